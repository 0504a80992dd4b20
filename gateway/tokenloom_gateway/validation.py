"""Checks a request and applies its defaults, once, so that nothing behind the gateway has to."""

from collections.abc import Collection

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import StringValue

from tokenloom.runtime.errors import RequestError, invalid
from tokenloom.v1.generation_pb2 import PRIORITY_BULK, PRIORITY_UNSPECIFIED, Chat, GenerateRequest
from tokenloom_gateway import limits

DEFAULT_NEW_TOKENS = 256
_UNFIT = 2**29 - 1  # The highest field number there is.


def marked_unfit(problem: str) -> bytes:
    """A field for a message that cannot be taken, which `check_known_fields` reports."""
    return b"\xfa\xff\xff\xff\x0f" + StringValue(value=problem).SerializeToString()[1:]


def check_known_fields(message: Message) -> None:
    """A setting from a newer proto would otherwise be dropped, and the answer silently wrong."""
    if unknown := UnknownFieldSet(message):
        if unknown[0].field_number == _UNFIT and isinstance(problem := unknown[0].data, bytes):
            raise invalid(problem[:500].decode(errors="replace"))
        raise invalid(
            f"{message.DESCRIPTOR.name} field number {unknown[0].field_number} "
            "is not implemented by this gateway"
        )


def is_bulk(priority: int) -> bool:
    if priority not in (PRIORITY_UNSPECIFIED, PRIORITY_BULK):
        raise invalid(f"priority is {priority}; it must be PRIORITY_BULK or absent")
    return priority == PRIORITY_BULK


def check_request(request: GenerateRequest) -> None:
    """All that can be told without the model."""
    check_known_fields(request)
    check_salt(request.cache_salt)
    match request.WhichOneof("prompt"):
        case None:
            raise invalid("the request has no prompt; set text, token_ids or chat")
        case "text":
            limits.check_text("text", request.text)
        case "chat":
            check_chat("chat", request.chat)
        case "token_ids" if not request.token_ids.ids:
            raise invalid("token_ids is empty; a prompt needs at least 1 token")
        case "token_ids":
            limits.at_most("token_ids", len(request.token_ids.ids), "ids", limits.MAX_CALL_TOKENS)
    if request.HasField("truncate_prompt_tokens") and request.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens is 0; it must be at least 1, or absent to keep all")
    if request.HasField("max_new_tokens") and request.min_new_tokens > request.max_new_tokens:
        raise invalid(
            f"min_new_tokens is {request.min_new_tokens} and max_new_tokens only "
            f"{request.max_new_tokens}; lower the first or raise the second"
        )


def check_salt(cache_salt: str) -> None:
    limits.at_most("cache_salt", len(cache_salt), "characters", limits.MAX_ID_CHARACTERS)


def check_chat(field: str, chat: Chat) -> None:
    limits.at_most(field, chat.ByteSize(), "bytes", limits.MAX_TEXT_BYTES)
    limits.check_items(f"{field}.messages", chat.messages)
    if not chat.messages:
        raise invalid(f"{field}.messages is empty; a chat needs at least 1 message")
    check_known_fields(chat)
    for index, message in enumerate(chat.messages):
        check_known_fields(message)
        if not message.role:
            raise invalid(f"{field}.messages[{index}].role is empty; set it, such as to 'user'")


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if len(ids) and (largest := np.asarray(ids).max()) >= vocab_size:
        raise invalid(
            f"{field} holds token id {largest}; the vocabulary has {vocab_size} tokens, "
            f"0 to {vocab_size - 1}"
        )


def new_token_budget(request: GenerateRequest, prompt_tokens: int, context: int) -> int:
    left = context - prompt_tokens
    if request.HasField("max_new_tokens"):
        field, needed, budget = "max_new_tokens", request.max_new_tokens, request.max_new_tokens
    else:
        field, needed = "min_new_tokens", max(request.min_new_tokens, 1)
        budget = max(needed, min(DEFAULT_NEW_TOKENS, left))
    if needed <= left:
        return budget
    if left > 0:
        raise invalid(
            f"the prompt's {prompt_tokens} tokens plus {field} {needed} exceed the model's context "
            f"of {context}; lower {field} to {left}{_or_truncate(request, context)}"
        )
    raise no_room(request, str(prompt_tokens), context)


def no_room(request: GenerateRequest, tokens: str, context: int) -> RequestError:
    return invalid(
        f"the prompt ({request.WhichOneof('prompt')}) has {tokens} tokens, which leaves no "
        f"room in the model's context of {context}; shorten it{_or_truncate(request, context)}"
    )


def _or_truncate(request: GenerateRequest, context: int) -> str:
    usual = max(request.min_new_tokens, min(DEFAULT_NEW_TOKENS, context // 4), 1)
    fits = context - (request.max_new_tokens if request.HasField("max_new_tokens") else usual)
    return f" or set truncate_prompt_tokens to {fits}" if fits > 0 else ""
