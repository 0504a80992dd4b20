"""/v1/chat/completions: its parameters, and the shape of its choices."""

from functools import partial
from itertools import islice
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.sampling import output_count
from tokenloom_gateway.http import decoding, logprobs
from tokenloom_gateway.http.errors import bad_value, unsupported
from tokenloom_gateway.http.json_writing import json_array, json_object
from tokenloom_gateway.http.order import Order, Prompt, Streaming
from tokenloom_gateway.http.parameters import Parameters, checked, checked_json, objects

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TIERS = ("auto", "default", "flex", "scale", "priority", "fast")
# They label the request or hint at speed, and so ask nothing of the answer.
_IGNORED = {
    **dict.fromkeys(("metadata", "prediction", "prompt_cache_options"), dict),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key", "prompt_cache_retention"), str),
    **dict.fromkeys(("store", "parallel_tool_calls"), bool),
}


def parameter_of(body: Parameters) -> dict[str, str]:
    newer = "max_completion_tokens"
    return decoding.PARAMETER_OF | {
        **dict.fromkeys(("chat", "chat.messages"), "messages"),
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
        if body.choice("service_tier", *_TIERS, default="auto") == "flex":
            request.priority = pb.PRIORITY_BULK
        _pass_over_tools(body, "tools", "tool_choice")
        _pass_over_tools(body, "functions", "function_call")
        body.only("modalities", ["text"], [])
        body.only("verbosity", "medium")
        body.ignore(**_IGNORED)
    n = output_count(request)
    decoding.avoid_equal_samples(request)
    kind = "chat.completion.chunk" if streaming else "chat.completion"
    new_choice = partial(_Choice, streamed=bool(streaming))
    return Order([request], n, streaming, new_choice, "chatcmpl", kind)


def _pass_over_tools(body: Parameters, tools: str, choice: str) -> None:
    """Takes any pair of them that allows no call."""
    chosen = body.any(choice) if choice in body else "auto"
    if body.get(tools, list) and chosen != "none":
        raise unsupported(tools, f', except with {choice} "none"')
    if chosen not in ("none", "auto"):
        raise unsupported(choice, ', except as "none" or "auto"')


def _chat(body: Parameters) -> pb.Chat:
    limits.check_items("messages", messages := body.need("messages", list))
    chat = pb.Chat(
        messages=map(_message, objects("messages", messages)),
        continue_final_message=bool(body.get("continue_final_message", bool)),
    )
    arguments = {}
    if (opened := body.get("add_generation_prompt", bool)) is not None:
        arguments["add_generation_prompt"] = opened
    if "reasoning_effort" in body:
        body.only("reasoning_effort", "none")
        arguments["enable_thinking"] = False
    if arguments := arguments | (body.get("chat_template_kwargs", dict) or {}):
        most = limits.MAX_TEXT_BYTES
        chat.template_args_json = checked_json("chat_template_kwargs", arguments, most)
    return chat


def _message(message: Parameters) -> pb.ChatMessage:
    with message:
        role, path = _ROLES[message.choice("role", *_ROLES)], message.path("content")
        for name in ("tool_calls", "annotations"):  # As in an answer that is sent back whole.
            message.only(name, [])
        refusal = message.get("refusal", str) if role == "assistant" else None
        if role == "assistant" and "parsed" in message:
            message.any("parsed")  # The content again, as OpenAI's libraries have read it.
        absent = role == "assistant" and "content" not in message
        if isinstance(content := "" if absent else message.any("content"), list):
            limits.check_items(path, content)
            content = "\n".join(map(_text, objects(path, content)))
        content = "\n".join(filter(None, (checked(path, content, str), refusal)))
        return pb.ChatMessage(role=role, content=content, name=message.get("name", str) or "")


def _text(part: Parameters) -> str:
    with part:
        part.ignore(prompt_cache_breakpoint=dict)  # Every prefix is cached.
        return part.need(part.choice("type", "text", "refusal"), str)


class _Choice:
    def __init__(self, prompt: Prompt, streamed: bool):
        self._key = "delta" if streamed else "message"
        self._opening = {"role": "assistant"}
        scored = prompt.request.HasField("logprobs")
        self._names = prompt.names if scored else None

    def __call__(self, output: pb.Output) -> dict[str, Any]:
        opening, self._opening = self._opening, {}
        choice: dict[str, Any] = {self._key: opening | {"content": output.text}, "logprobs": None}
        if self._names:
            ended = output.finish_reason == pb.FINISH_REASON_EOS  # Which is no part of the content.
            entries = islice(logprobs.entries(output, self._names), len(output.token_ids) - ended)
            choice["logprobs"] = json_object({"content": json_array(entries), "refusal": None})
        return choice
