"""/v1/chat/completions: its parameters, and the shape of its choices."""

from functools import partial
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.sampling import output_count
from tokenloom_gateway.http import calling, fields, logprobs, parameters
from tokenloom_gateway.http.answering import Order, Prompt
from tokenloom_gateway.http.errors import bad_value, unsupported
from tokenloom_gateway.http.fields import NO, YES, Body, Count, Item, Object, Text, TextOr, only
from tokenloom_gateway.http.parameters import Parameters, avoid_equal_samples
from tokenloom_gateway.http.reply import json_array, json_object

NAMES = (
    parameters.NAMES
    | calling.NAMES
    | {
        **dict.fromkeys(("chat", "chat.messages"), "messages"),
        "chat.reasoning.effort": "reasoning_effort",
        "logprobs": "top_logprobs",
    }
)
_ENDED = (pb.FINISH_REASON_EOS, pb.FINISH_REASON_TOOL_CALLS)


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
    role: Literal["system", "developer", "user", "assistant", "tool"]
    annotations: Annotated[Any, only([])] = None  # As in an answer that is sent back.
    content: _Content
    name: Text = ""
    tool_call_id: Text = ""

    def to_proto(self) -> pb.ChatMessage:
        given = self.content
        content = given if isinstance(given, str) else "\n".join(part.text for part in given)
        role = "system" if self.role == "developer" else self.role
        return pb.ChatMessage(
            role=role, content=content, name=self.name, tool_call_id=self.tool_call_id
        )


class _Called(Item):
    name: Text
    arguments: Text = ""


class _Call(Item):
    type: Literal["function"] = "function"
    id: Text = ""
    function: _Called


class _Answer(_Message):
    content: _Content = ""
    refusal: Text = ""
    parsed: Any = None  # The content again, as OpenAI's libraries have read it.
    tool_calls: Annotated[list[_Call], fields.at_most(limits.MAX_ITEMS)] = Field(default=[])
    reasoning_content: Text = ""
    reasoning: Text = ""  # Another server's name for it.

    def to_proto(self) -> pb.ChatMessage:
        message = super().to_proto()
        message.content = "\n".join(filter(None, (message.content, self.refusal)))
        message.reasoning = self.reasoning_content or self.reasoning
        for call in self.tool_calls:
            name, arguments = call.function.name, call.function.arguments
            message.tool_calls.add(id=call.id, name=name, arguments=arguments)
        return message


_AnyMessage = Annotated[
    Annotated[_Answer, YES] | Annotated[_Message, NO], fields.has("role", "assistant")
]
Messages = Annotated[list[_AnyMessage], fields.at_most(limits.MAX_ITEMS)]


class _Tool(Body):
    type: Literal["function"] = "function"
    function: calling.Function


_Tools = Annotated[list[_Tool], calling.AT_MOST]


class _AllowedTools(Body):
    mode: calling.Mode
    tools: _Tools


class _Allowed(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


_NamedOrAllowed: Any = fields.by_type("function", function=_Tool, allowed_tools=_Allowed)
_ToolChoice = Annotated[
    Annotated[_NamedOrAllowed, YES] | Annotated[calling.Mode, NO], fields.IS_OBJECT
]


class Conversation(Body):
    """All that decides a chat's prompt."""

    messages: Messages
    tools: _Tools = Field(default=[])
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Text = ""
    reasoning_budget: Count | None = None
    chat_template_kwargs: Object | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat(self) -> pb.Chat:
        functions = enumerate(tool.function for tool in self.tools)
        chat = pb.Chat(
            messages=(message.to_proto() for message in self.messages),
            continue_final_message=self.continue_final_message,
            tools=(each.to_proto(f"tools[{at}].function.parameters") for at, each in functions),
            tool_choice=self._choice(),
        )
        if self.reasoning_effort or self.reasoning_budget is not None:
            wanted = pb.Reasoning(effort=self.reasoning_effort, max_tokens=self.reasoning_budget)
            chat.reasoning.CopyFrom(wanted)
        arguments = {}
        if self.add_generation_prompt is not None:
            arguments["add_generation_prompt"] = self.add_generation_prompt
        if arguments := arguments | (self.chat_template_kwargs or {}):
            most = limits.MAX_TEXT_BYTES
            chat.template_args_json = fields.checked_json("chat_template_kwargs", arguments, most)
        return chat

    def _choice(self) -> pb.ToolChoice | None:
        match wanted := self.tool_choice:
            case _Tool():
                return calling.named(wanted.function.name)
            case _Allowed(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return calling.allowed(allowed.mode, self.parallel_tool_calls, names)
        return calling.choice(wanted, self.parallel_tool_calls)


class ChatBody(Conversation, Parameters):
    INSTEAD: ClassVar = dict.fromkeys(
        ("reasoning", "thinking", "enable_thinking"), "reasoning_effort"
    )

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    service_tier: Literal["auto", "default", "flex", "scale", "priority", "fast"] = "auto"
    # These are taken only with values that ask for nothing.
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


def read_order(members: dict[str, Any]) -> Order:
    body = ChatBody.read(members)
    request = body.settings()
    names = dict(NAMES)
    if (most := body.max_completion_tokens) is not None:
        if body.max_tokens not in (None, most):
            raise bad_value("max_tokens", "differs from max_completion_tokens; remove one")
        request.max_new_tokens, names["max_new_tokens"] = most, "max_completion_tokens"
    if body.logprobs:
        request.logprobs = body.top_logprobs
    elif body.top_logprobs:
        raise bad_value("top_logprobs", "needs logprobs to be true")
    request.chat.CopyFrom(body.chat())
    if body.service_tier == "flex":
        request.priority = pb.PRIORITY_BULK
    if body.functions and body.function_call != "none":
        raise unsupported("functions", ', except with function_call "none"; use tools')
    if body.function_call not in ("none", "auto"):
        raise unsupported("function_call", ', except as "none" or "auto"; use tool_choice')
    n = output_count(request)
    avoid_equal_samples(request)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    new_choice = partial(_Choice, streamed=body.stream)
    return Order([request], names, n, body.streaming, new_choice, "chatcmpl", kind)


class _Choice:
    def __init__(self, prompt: Prompt, streamed: bool):
        self._key = "delta" if streamed else "message"
        self._opening = {"role": "assistant"}
        scored = prompt.request.HasField("logprobs")
        self._names = prompt.names if scored else None

    def __call__(self, output: pb.Output) -> dict[str, Any]:
        opening, self._opening = self._opening, {}
        message: dict[str, Any] = opening | {"content": output.text}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [self._call(call) for call in output.tool_calls]
            message["content"] = output.text or None
        choice: dict[str, Any] = {self._key: message, "logprobs": None}
        if self._names:
            ended = output.finish_reason in _ENDED  # By a token that is no part of the content.
            entries = islice(logprobs.entries(output, self._names), len(output.token_ids) - ended)
            choice["logprobs"] = json_object({"content": json_array(entries), "refusal": None})
        return choice

    def _call(self, call: pb.ToolCall) -> dict[str, Any]:
        place = {"index": call.index} if self._key == "delta" else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}
