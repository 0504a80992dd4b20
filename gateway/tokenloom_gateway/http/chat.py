"""/v1/chat/completions: its parameters, and the shape of its choices."""

from functools import partial
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.sampling import output_count
from tokenloom_gateway.http import fields, logprobs
from tokenloom_gateway.http.answering import Order, Prompt
from tokenloom_gateway.http.errors import bad_value, unsupported
from tokenloom_gateway.http.fields import NO, YES, Body, Count, Object, Text, TextOr, only
from tokenloom_gateway.http.parameters import NAMES, Parameters, avoid_equal_samples
from tokenloom_gateway.http.reply import json_array, json_object


class _TextPart(Body):
    type: Literal["text", "refusal"]
    text: Text
    prompt_cache_breakpoint: Object | None = None  # Every prefix is cached.


class _RefusalPart(_TextPart):
    text: Text = Field(alias="refusal")


_Part = Annotated[
    Annotated[_RefusalPart, YES] | Annotated[_TextPart, NO], fields.has("type", "refusal")
]
_Parts = Annotated[list[_Part], fields.at_most(limits.MAX_ITEMS)]
_Content = TextOr[_Parts]


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    tool_calls: Annotated[Any, only([])] = None  # These two: as in an answer that is sent back.
    annotations: Annotated[Any, only([])] = None
    content: _Content
    name: Text = ""

    def to_proto(self) -> pb.ChatMessage:
        given = self.content
        content = given if isinstance(given, str) else "\n".join(part.text for part in given)
        content = "\n".join(filter(None, (content, getattr(self, "refusal", ""))))
        role = "system" if self.role == "developer" else self.role
        return pb.ChatMessage(role=role, content=content, name=self.name)


class _Answer(_Message):
    content: _Content = ""
    refusal: Text = ""
    parsed: Any = None  # The content again, as OpenAI's libraries have read it.


_AnyMessage = Annotated[
    Annotated[_Answer, YES] | Annotated[_Message, NO], fields.has("role", "assistant")
]


class ChatBody(Parameters):
    messages: Annotated[list[_AnyMessage], fields.at_most(limits.MAX_ITEMS)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    chat_template_kwargs: Object | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: Annotated[Any, only("none")] = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] = "auto"
    # These are taken only with values that ask for nothing.
    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    functions: list[Any] | None = None
    function_call: Any = "auto"
    modalities: Annotated[Any, only(["text"], [])] = None
    verbosity: Annotated[Any, only("medium")] = None
    # These label the request or hint at speed, and so ask nothing of the answer.
    metadata: Object | None = None
    prediction: Object | None = None
    prompt_cache_options: Object | None = None
    prompt_cache_key: Text = ""
    prompt_cache_retention: Text = ""
    safety_identifier: Text = ""
    store: bool = False
    parallel_tool_calls: bool = False


def read_order(members: dict[str, Any]) -> Order:
    body = ChatBody.read(members)
    request = body.settings()
    names = NAMES | {"chat": "messages", "chat.messages": "messages", "logprobs": "top_logprobs"}
    if (most := body.max_completion_tokens) is not None:
        if body.max_tokens not in (None, most):
            raise bad_value("max_tokens", "differs from max_completion_tokens; remove one")
        request.max_new_tokens, names["max_new_tokens"] = most, "max_completion_tokens"
    if body.logprobs:
        request.logprobs = body.top_logprobs
    elif body.top_logprobs:
        raise bad_value("top_logprobs", "needs logprobs to be true")
    request.chat.CopyFrom(_chat(body))
    if body.service_tier == "flex":
        request.priority = pb.PRIORITY_BULK
    for tools, choice in (("tools", "tool_choice"), ("functions", "function_call")):
        if getattr(body, tools) and getattr(body, choice) != "none":
            raise unsupported(tools, f', except with {choice} "none"')
        if getattr(body, choice) not in ("none", "auto"):
            raise unsupported(choice, ', except as "none" or "auto"')
    n = output_count(request)
    avoid_equal_samples(request)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    new_choice = partial(_Choice, streamed=body.stream)
    return Order([request], names, n, body.streaming, new_choice, "chatcmpl", kind)


def _chat(body: ChatBody) -> pb.Chat:
    messages = (message.to_proto() for message in body.messages)
    chat = pb.Chat(messages=messages, continue_final_message=body.continue_final_message)
    arguments = {}
    if body.add_generation_prompt is not None:
        arguments["add_generation_prompt"] = body.add_generation_prompt
    if body.reasoning_effort:
        arguments["enable_thinking"] = False
    if arguments := arguments | (body.chat_template_kwargs or {}):
        most = limits.MAX_TEXT_BYTES
        chat.template_args_json = fields.checked_json("chat_template_kwargs", arguments, most)
    return chat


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
