"""Refuses a request that is malformed or out of range, so that no later stage has to."""

import math
from collections.abc import Collection

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import StringValue

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import PRIORITY_BULK, PRIORITY_UNSPECIFIED, Chat, GenerateRequest
from tokenloom_gateway.admission import chats, limits, sampling
from tokenloom_gateway.admission.errors import FieldError, bad_field

_UNFIT = 2**29 - 1  # The highest field number there is.
_CONFLICTS = {
    "stop": "could end the answer before it is valid",
    "stop_token_ids": "could end the answer before it is valid",
    "ignore_eos": "would go on past the end of the answer",
    "min_new_tokens": "could ask for more than a valid answer has",
    "no_repeat_ngram_size": "could ban the only valid token",
}
_OPENS = ("{", "[", '"')
# Each field's least and greatest value, and what leaves it without effect.
_RANGES: dict[str, tuple[float, float, str]] = {
    "temperature": (0, math.inf, "0 is greedy"),
    "top_p": (0, 1, "1 turns it off"),
    "min_p": (0, 1, "0 turns it off"),
    "repetition_penalty": (0.01, 100, "1 turns it off"),
    "presence_penalty": (-2, 2, "0 turns it off"),
    "frequency_penalty": (-2, 2, "0 turns it off"),
    "length_penalty": (-10, 10, "the default is 1"),
    "num_sequences": (1, limits.MAX_SEQUENCES, "the default is 1"),
    "num_beams": (1, limits.MAX_BEAMS, "1 turns beam search off"),
    "no_repeat_ngram_size": (0, limits.MAX_NGRAM, "0 turns it off"),
    "logprobs": (0, limits.MAX_ALTERNATIVES, "0 gives no alternatives"),
    "prompt_logprobs": (0, limits.MAX_ALTERNATIVES, "0 gives no alternatives"),
}
_BEAM_DEFAULTS = {"length_penalty": 1, "early_stopping": False}


def marked_unfit(problem: str) -> bytes:
    """A field that marks a message as unparsable. `check_known_fields` reports the problem."""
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
    """Every check that needs no model."""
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
            raise bad_field("token_ids", "is empty; a prompt needs at least 1 token")
        case "token_ids":
            limits.at_most("token_ids", len(request.token_ids.ids), "ids", limits.MAX_CALL_TOKENS)
    if request.HasField("truncate_prompt_tokens") and request.truncate_prompt_tokens == 0:
        raise bad_field(
            "truncate_prompt_tokens", "is 0; it must be at least 1, or absent to keep all"
        )
    if request.HasField("max_new_tokens") and request.min_new_tokens > request.max_new_tokens:
        template = "{field} is {} and {max_new_tokens} only {}; lower the first or raise the second"
        raise FieldError("min_new_tokens", template, request.min_new_tokens, request.max_new_tokens)
    check_settings(request)
    check_received(request)


def check_salt(cache_salt: str) -> None:
    limits.at_most("cache_salt", len(cache_salt), "characters", limits.MAX_ID_CHARACTERS)


def check_chat(field: str, chat: Chat) -> None:
    limits.at_most(field, chat.ByteSize(), "bytes", limits.MAX_TEXT_BYTES)
    limits.check_items(f"{field}.messages", chat.messages)
    if not chat.messages:
        raise bad_field(f"{field}.messages", "is empty; a chat needs at least 1 message")
    chats.check_tools(field, chat)
    chats.check_reasoning(field, chat.reasoning)
    for part in (chat, chat.tool_choice, chat.reasoning, *chat.tools):
        check_known_fields(part)
    for index, message in enumerate(chat.messages):
        for part in (message, *message.tool_calls):
            check_known_fields(part)
        chats.check_calls(f"{field}.messages[{index}]", message)
        if not message.role:
            raise invalid(f"{field}.messages[{index}].role is empty; set it, such as to 'user'")


def check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if len(ids) and (largest := np.asarray(ids).max()) >= vocab_size:
        known = f"the vocabulary has {vocab_size} tokens, 0 to {vocab_size - 1}"
        raise bad_field(field, f"holds token id {largest}; {known}")


def _check_format(request: GenerateRequest) -> None:
    """Every check that needs no compiling."""
    if not (field := request.WhichOneof("format")):
        return
    if not (source := getattr(request, field)):
        raise bad_field(field, "is empty; leave it absent for free text")
    limit = limits.MAX_REGEX_BYTES if field == "regex" else limits.MAX_SCHEMA_BYTES
    limits.at_most(field, len(source.encode()), "bytes", limit)
    for setting, reason in _CONFLICTS.items():
        if getattr(request, setting):
            template = "{field} does not work with {" + field + "}, as it {}; remove one"
            raise FieldError(setting, template, reason)
    if sampling.is_only_scored(request):
        raise FieldError(
            "max_new_tokens", "{field} is 0, which only scores; remove {" + field + "}"
        )


def _check_tool_settings(request: GenerateRequest) -> None:
    if chats.callable_tools(request.chat):
        for setting, reason in _CONFLICTS.items():
            if setting != "stop" and getattr(request, setting):  # That applies only to the text.
                template = "{field} does not work with tools, as it {}; remove one"
                raise FieldError(setting, template, reason)


def check_prefill(request: GenerateRequest) -> None:
    """A schema holds for the new text alone, so a value that was begun would be begun again."""
    chats.check_continued(request.chat)
    if request.HasField("json_schema") and request.chat.messages[-1].content.lstrip()[:1] in _OPENS:
        raise FieldError(
            "json_schema",
            "continue_final_message does not work with {field} when the last message begins "
            "the JSON, as the answer is a whole value of its own; remove that message",
        )


def check_settings(request: GenerateRequest) -> None:
    """Refuses what is out of range, and what cannot do what the caller meant."""
    for field, (least, most, hint) in _RANGES.items():
        value = sampling.value_of(request, field, least)
        # The slack is for a bound such as 0.01, which a 32-bit field cannot hold exactly.
        if not (math.isfinite(value) and least - abs(least) * 1e-6 <= value <= most):
            allowed = (
                f"from {least} to {most}" if most < math.inf else f"finite and at least {least}"
            )
            raise bad_field(field, f"is {value:.10g}; it must be {allowed} ({hint})")
    if sampling.value_of(request, "top_p", 1) == 0:
        allowed = "above 0 and at most 1 (1 turns it off, and temperature 0 is greedy)"
        raise bad_field("top_p", f"is 0, which keeps no token; it must be {allowed}")
    limits.at_most("stop", len(request.stop), "strings", limits.MAX_STOPS)
    limits.at_most("stop_token_ids", len(request.stop_token_ids), "ids", limits.MAX_STOP_TOKENS)
    limits.at_most("logit_bias", len(request.logit_bias), "tokens", limits.MAX_BIASES)
    for token, bias in sorted(request.logit_bias.items()):
        if not -100 <= bias <= 100:
            raise bad_field(
                "logit_bias", f"is {bias:g} for token {token}; it must be from -100 to 100"
            )
    for index, stop in enumerate(request.stop):
        limits.at_most(f"stop[{index}]", len(stop), "characters", limits.MAX_STOP_CHARACTERS)
        if not stop:
            raise bad_field(f"stop[{index}]", "is empty, so it would match at once; remove it")
    if sampling.is_only_scored(request) and sampling.sequence_count(request) > 1:
        template = "{field} is 0, which only scores; remove num_beams and {num_sequences}"
        raise FieldError("max_new_tokens", template)
    if request.num_beams > 1:
        _check_beams(request)
    else:
        _check_samples(request)
    _check_format(request)
    _check_tool_settings(request)


def _check_beams(request: GenerateRequest) -> None:
    if field := next(sampling.changed(request, {"temperature": 0} | sampling.FILTERS_OFF), None):
        asks = f"is {getattr(request, field):g}, which asks for sampling"
        fix = "beam search does not sample, so remove one of them"
        raise bad_field(field, f"{asks}, and num_beams is {request.num_beams}; {fix}")
    if request.stop:
        raise bad_field("stop", "strings do not work with num_beams; use stop_token_ids instead")
    if sampling.output_count(request) > request.num_beams:
        problem = f"is {request.num_sequences} and num_beams only {request.num_beams}"
        raise bad_field("num_sequences", f"{problem}; raise num_beams to at least that")


def check_beam_settings(request: GenerateRequest) -> None:
    if request.num_beams <= 1 and (field := next(sampling.changed(request, _BEAM_DEFAULTS), None)):
        raise bad_field(field, "applies only to beam search; set num_beams above 1, or remove it")


def _check_samples(request: GenerateRequest) -> None:
    if not request.model_defaults:  # If so, the checkpoint may have beams.
        check_beam_settings(request)
    if sampling.output_count(request) > 1:
        for certain, cause, fix in (
            (
                sampling.temperature(request) == 0,
                "temperature 0",
                "raise temperature or set num_beams",
            ),
            (request.top_k == 1, "top_k 1", "raise top_k"),
            (request.min_p == 1, "min_p 1", "lower min_p"),
        ):
            if certain:
                problem = f"is {request.num_sequences}, but with {cause} they would all be the same"
                raise bad_field("num_sequences", f"{problem}; {fix}")


def check_received(request: GenerateRequest) -> None:
    if not request.received:
        return
    if not request.fingerprint:
        raise invalid("received is set without fingerprint; give the one that the stream reported")
    if sampling.samples(request) and not request.HasField("seed"):
        raise invalid("received is set without seed; give the one that the stream reported")
    count, seen = sampling.output_count(request), set()
    for progress in request.received:
        check_known_fields(progress)
        if progress.index >= count:
            raise invalid(f"received has index {progress.index}; it must be 0 to {count - 1}")
        if progress.index in seen:
            raise invalid(f"received has index {progress.index} twice")
        seen.add(progress.index)
    limits.at_most("received", received_tokens(request), "tokens in all", limits.MAX_ANSWER_TOKENS)


def received_tokens(request: GenerateRequest) -> int:
    return sum(len(progress.token_ids) for progress in request.received)
