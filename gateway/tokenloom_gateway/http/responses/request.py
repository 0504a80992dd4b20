"""The parameters of /v1/responses, and the GenerateRequest that they make."""

import json
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.http import calling, fields
from tokenloom_gateway.http.errors import unsupported
from tokenloom_gateway.http.fields import NO, YES, Body, Count, Item, Object, Text, TextOr, only
from tokenloom_gateway.http.parameters import ANY_OBJECT, Sampling, Schema

NAMES = calling.NAMES | {
    **dict.fromkeys(("chat", "chat.messages"), "input"),
    "chat.reasoning.effort": "reasoning.effort",
    "max_new_tokens": "max_output_tokens",
    "json_schema": "text.format",
}
# A custom tool takes free text. To the model, it is a function with this one argument.
CUSTOM_INPUT = "input"
_CUSTOM = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}
_AT_MOST = fields.at_most(limits.MAX_ITEMS)
_STORED = ("previous_response_id", "conversation", "prompt", "background")
_NOTHING_STORED = ", since this gateway stores nothing; send the whole conversation as input"


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _Part(Item):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: Text = ""
    refusal: Text = ""


_Parts = TextOr[Annotated[list[_Part], _AT_MOST]]


def _joined(given: str | list[_Part]) -> str:
    return given if isinstance(given, str) else "\n".join(p.text or p.refusal for p in given)


class _Message(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def to_proto(self) -> pb.ChatMessage:
        role = "system" if self.role == "developer" else self.role
        return pb.ChatMessage(role=role, content=_joined(self.content))


class _Reasoning(Item):
    content: _Parts = ""
    summary: _Parts = ""

    def to_proto(self) -> pb.ChatMessage:
        return pb.ChatMessage(role="assistant", reasoning=_joined(self.content or self.summary))


class _Call(Item):
    call_id: Text
    name: Text
    namespace: Text = ""
    arguments: Text = ""
    input: Text | None = None  # Of a custom tool.

    def to_proto(self) -> pb.ChatMessage:
        arguments = self.arguments if self.input is None else json.dumps({CUSTOM_INPUT: self.input})
        name = _full_name(self.namespace, self.name)
        call = pb.ToolCall(id=self.call_id, name=name, arguments=arguments)
        return pb.ChatMessage(role="assistant", tool_calls=[call])


class _Result(Item):
    call_id: Text = ""
    output: _Parts

    def to_proto(self) -> pb.ChatMessage:
        return pb.ChatMessage(role="tool", content=_joined(self.output), tool_call_id=self.call_id)


_InputItem: Any = fields.by_type(
    "message",
    message=_Message,
    reasoning=_Reasoning,
    function_call=_Call,
    function_call_output=_Result,
    custom_tool_call=_Call,
    custom_tool_call_output=_Result,
)


class _Function(calling.Function):
    type: Literal["function"]
    allowed_callers: calling.Direct = None
    defer_loading: bool = False  # Every tool is shown.
    output_schema: Object | None = None


class _Grammar(Body):
    type: Literal["text", "grammar"]
    syntax: Text = ""
    definition: Text = ""


class _Custom(Body):
    type: Literal["custom"]
    name: Text
    description: Text = ""
    format: _Grammar = _Grammar(type="text")
    allowed_callers: calling.Direct = None
    defer_loading: bool = False

    def to_proto(self, where: str) -> pb.Tool:
        """The model is shown its grammar, and is not held to it."""
        syntax, grammar = self.format.syntax, self.format.definition
        shown = grammar and f"Its {CUSTOM_INPUT} must match this {syntax} grammar:\n{grammar}"
        description = "\n".join(filter(None, (self.description, shown)))
        return pb.Tool(name=self.name, description=description, parameters=json.dumps(_CUSTOM))


_Callable: Any = fields.by_type(function=_Function, custom=_Custom)


class _Namespace(Body):
    type: Literal["namespace"]
    name: Text
    description: Text = ""
    tools: Annotated[list[_Callable], calling.AT_MOST]


_Tool: Any = fields.by_type(function=_Function, custom=_Custom, namespace=_Namespace)


class _Named(Body):
    type: Literal["function", "custom"]
    name: Text
    namespace: Text = ""

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


class _Allowed(Body):
    type: Literal["allowed_tools"]
    mode: calling.Mode
    tools: Annotated[list[_Named], calling.AT_MOST]


_Choice: Any = fields.by_type(function=_Named, custom=_Named, allowed_tools=_Allowed)


class _Effort(Body):
    effort: Text = ""
    # The reasoning is given in full, and a template decides which turns' it shows.
    summary: Text = ""
    generate_summary: Text = ""
    context: Text = ""


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class _TextConfig(Body):
    format: _Format = _Format(type="text")
    verbosity: Text = ""


class Offered(NamedTuple):
    """A tool as the caller knows it."""

    custom: bool
    namespace: str
    name: str


class ResponsesBody(Sampling):
    INSTEAD: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        **dict.fromkeys(("reasoning_effort", "reasoning_budget"), "reasoning.effort"),
    }

    input: TextOr[Annotated[list[_InputItem], fields.at_most(4 * limits.MAX_ITEMS)]]
    instructions: Text = ""
    max_output_tokens: Count | None = None
    tools: Annotated[list[_Tool], calling.AT_MOST] = Field(default_factory=list)
    tool_choice: Annotated[
        Annotated[_Choice, YES] | Annotated[calling.Mode, NO], fields.IS_OBJECT
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Effort = _Effort()
    text: _TextConfig = _TextConfig()
    service_tier: Text = ""
    # These are taken only with values that ask for nothing.
    truncation: Annotated[Any, only("disabled")] = None
    top_logprobs: Annotated[Any, only(0)] = None
    include: Annotated[Any, only([], ["reasoning.encrypted_content"])] = None
    # These label the request or hint at speed, and so ask nothing of the answer.
    store: bool = False
    max_tool_calls: Count | None = None  # Of built-in tools.
    metadata: Object | None = None
    client_metadata: Object | None = None
    stream_options: Object | None = None
    prompt_cache_options: Object | None = None
    prompt_cache_key: Text = ""
    prompt_cache_retention: Text = ""
    safety_identifier: Text = ""
    user: Text = ""

    @classmethod
    def read(cls, members: dict[str, Any]) -> "ResponsesBody":
        if name := next(filter(members.get, _STORED), None):
            raise unsupported(name, _NOTHING_STORED)
        return super().read({k: v for k, v in members.items() if k not in _STORED})

    def request(self) -> pb.GenerateRequest:
        request = self.settings()
        if self.max_output_tokens is not None:
            request.max_new_tokens = self.max_output_tokens
        if self.service_tier == "flex":
            request.priority = pb.PRIORITY_BULK
        if (wanted := self.text.format).type != "text":
            schema = wanted.value if wanted.type == "json_schema" else ANY_OBJECT
            most = limits.MAX_SCHEMA_BYTES
            request.json_schema = fields.checked_json("text.format.schema", schema, most)
        given = [pb.ChatMessage(role="system", content=self.instructions)] * bool(self.instructions)
        if isinstance(self.input, str):
            given.append(pb.ChatMessage(role="user", content=self.input))
        else:
            given += (item.to_proto() for item in self.input)
        chat = pb.Chat(
            messages=calling.in_turns(given),
            tools=(tool for tool, _ in self.offered),
            tool_choice=self._choice(),
            reasoning=pb.Reasoning(effort=effort) if (effort := self.reasoning.effort) else None,
        )
        request.chat.CopyFrom(chat)
        return request

    @cached_property
    def offered(self) -> list[tuple[pb.Tool, Offered]]:
        found = []
        for index, given in enumerate(self.tools):
            namespace = given.name if isinstance(given, _Namespace) else ""
            for each in given.tools if isinstance(given, _Namespace) else [given]:
                tool = each.to_proto(f"tools[{index}].parameters")
                tool.name = _full_name(namespace, each.name)
                found.append((tool, Offered(isinstance(each, _Custom), namespace, each.name)))
        return found

    def _choice(self) -> pb.ToolChoice | None:
        match wanted := self.tool_choice:
            case _Named():
                return calling.named(wanted.full_name)
            case _Allowed():
                names = [each.full_name for each in wanted.tools]
                return calling.allowed(wanted.mode, self.parallel_tool_calls, names)
        return calling.choice(wanted, self.parallel_tool_calls)
