"""/v1/chat/completions: its parameters, and the shape of its choices."""

from functools import partial
from typing import Any

from google.protobuf.message import DecodeError, EncodeError

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import limits
from tokenloom_gateway.http import decoding, logprobs
from tokenloom_gateway.http.errors import bad_value
from tokenloom_gateway.http.order import Order, Prompt, Streaming
from tokenloom_gateway.http.parameters import Parameters, checked, objects

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none",),
    "store": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
}


def parameter_of(body: Parameters) -> dict[str, str]:
    newer = "max_completion_tokens"
    return decoding.PARAMETER_OF | {
        **dict.fromkeys(("chat", "chat.messages"), "messages"),
        "chat.template_args": "chat_template_kwargs",
        "logprobs": "top_logprobs",
        "max_new_tokens": newer if newer in body else "max_tokens",
    }


def read_order(body: Parameters) -> Order:
    with body:
        request, streaming = decoding.read_settings(body), Streaming.read(body)
        if (most := body.count("max_completion_tokens")) is not None:
            if request.HasField("max_new_tokens") and request.max_new_tokens != most:
                raise bad_value("max_tokens", "differs from max_completion_tokens; remove one")
            request.max_new_tokens = most
        alternatives = body.count("top_logprobs") or 0
        if body.get("logprobs", bool):
            request.logprobs = alternatives
        elif alternatives:
            raise bad_value("top_logprobs", "needs logprobs to be true")
        request.chat.CopyFrom(_chat(body))
        for name, values in _NEUTRAL.items():
            body.only(name, *values)
    kind = "chat.completion.chunk" if streaming else "chat.completion"
    new_choice = partial(_Choice, streamed=bool(streaming))
    slow = request.HasField("logprobs")
    return Order([request], streaming, new_choice, "chatcmpl", kind, slow)


def _chat(body: Parameters) -> pb.Chat:
    limits.check_items("messages", messages := body.need("messages", list))
    chat = pb.Chat(messages=map(_message, objects("messages", messages)))
    if arguments := body.get("chat_template_kwargs", dict):
        try:
            chat.template_args.update(arguments)
            return pb.Chat.FromString(chat.SerializeToString())  # As the tokenizer worker must.
        except (ValueError, OverflowError, RecursionError, DecodeError, EncodeError):
            problem = "is nested too deeply, or holds a number or a string that is not valid"
            raise bad_value("chat_template_kwargs", problem) from None
    return chat


def _message(message: Parameters) -> pb.ChatMessage:
    with message:
        role, path = _ROLES[message.choice("role", *_ROLES)], message.path("content")
        for name in ("tool_calls", "annotations"):  # As in an answer that is sent back whole.
            message.only(name, [])
        if role == "assistant" and "parsed" in message:
            message.any("parsed")  # The content again, as OpenAI's libraries have read it.
        if isinstance(content := message.any("content"), list):
            limits.check_items(path, content)
            content = "\n".join(map(_text, objects(path, content)))
        return pb.ChatMessage(role=role, content=checked(path, content, str))


def _text(part: Parameters) -> str:
    with part:
        part.choice("type", "text")
        return part.need("text", str)


class _Choice:
    def __init__(self, prompt: Prompt, streamed: bool):
        self._key = "delta" if streamed else "message"
        self._opening = {"role": "assistant"}
        scored = prompt.request.HasField("logprobs")
        self._name = logprobs.TokenNames(prompt.vocabulary) if scored else None

    def __call__(self, output: pb.Output) -> dict[str, Any]:
        opening, self._opening = self._opening, {}
        choice: dict[str, Any] = {self._key: opening | {"content": output.text}, "logprobs": None}
        if self._name:
            entries = logprobs.entries(output, self._name)
            ended = output.finish_reason == pb.FINISH_REASON_EOS  # Which is no part of the content.
            choice["logprobs"] = {"content": entries[: -1 if ended else None], "refusal": None}
        return choice
