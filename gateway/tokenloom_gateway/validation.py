"""Checks a request and applies its defaults, once, so that nothing behind the gateway has to."""

from collections.abc import Sequence

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway import limits

DEFAULT_NEW_TOKENS = 256


def check_known_fields(message: Message) -> None:
    """A setting from a newer proto would otherwise be dropped, and the answer silently wrong."""
    if unknown := UnknownFieldSet(message):
        raise invalid(
            f"{message.DESCRIPTOR.name} field number {unknown[0].field_number} "
            "is not implemented by this gateway"
        )


def check_request(request: GenerateRequest) -> None:
    """All that can be told without the model."""
    check_known_fields(request)
    match request.WhichOneof("prompt"):
        case None:
            raise invalid("the request has no prompt; set text or token_ids")
        case "text":
            limits.check_text("text", request.text)
        case "token_ids" if not request.token_ids.ids:
            raise invalid("token_ids is empty; a prompt needs at least 1 token")
        case "token_ids":
            limits.at_most("token_ids", len(request.token_ids.ids), "ids", limits.MAX_CALL_TOKENS)
    if request.HasField("truncate_prompt_tokens") and request.truncate_prompt_tokens == 0:
        raise invalid("truncate_prompt_tokens is 0; it must be at least 1, or absent to keep all")


def check_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and (largest := max(ids)) >= vocab_size:
        raise invalid(
            f"{field} holds token id {largest}; the vocabulary has {vocab_size} tokens, "
            f"0 to {vocab_size - 1}"
        )


def new_token_budget(request: GenerateRequest, prompt_tokens: int, context: int) -> int:
    left = context - prompt_tokens
    if not request.HasField("max_new_tokens"):
        if left > 0:
            return min(DEFAULT_NEW_TOKENS, left)
    elif request.max_new_tokens <= left:
        return request.max_new_tokens
    elif left > 0:
        raise invalid(
            f"the prompt's {prompt_tokens} tokens plus max_new_tokens {request.max_new_tokens} "
            f"exceed the model's context of {context}; lower max_new_tokens to {left} "
            "or set truncate_prompt_tokens"
        )
    raise invalid(
        f"the prompt ({request.WhichOneof('prompt')}) has {prompt_tokens} tokens, which leaves no "
        f"room in the model's context of {context}; shorten it or set truncate_prompt_tokens"
    )
