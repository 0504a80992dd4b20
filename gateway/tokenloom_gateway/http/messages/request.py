"""The parameters of /v1/messages and its count_tokens, and the GenerateRequest that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.http import calling, fields
from tokenloom_gateway.http.fields import Body, Count, Item, Object, Text, TextOr
from tokenloom_gateway.http.parameters import Sampling

NAMES = calling.NAMES | {
    **dict.fromkeys(("chat", "chat.messages"), "messages"),
    "max_new_tokens": "max_tokens",
    "stop": "stop_sequences",
    "json_schema": "output_config.format",
}
_AT_MOST = fields.at_most(limits.MAX_ITEMS)
# Claude Code puts this first, and it differs in every request, so that no prefix would be cached.
_BILLING = "x-anthropic-billing-header:"


class _TextBlock(Item):
    type: Literal["text"]
    text: Text


_Texts = TextOr[Annotated[list[_TextBlock], _AT_MOST]]


def _joined(given: str | list[_TextBlock]) -> str:
    return given if isinstance(given, str) else "\n".join(block.text for block in given)


class _Thinking(Item):
    thinking: Text = ""  # A redacted one has none.


class _ToolUse(Item):
    id: Text
    name: Text
    input: Object


class _ToolResult(Item):
    tool_use_id: Text
    content: _Texts = ""
    is_error: bool = False


_Block: Any = fields.by_type(
    text=_TextBlock,
    thinking=_Thinking,
    redacted_thinking=_Thinking,
    tool_use=_ToolUse,
    tool_result=_ToolResult,
)


class _Message(Item):
    role: Literal["user", "assistant", "system"]
    content: TextOr[Annotated[list[_Block], _AT_MOST]]

    def to_protos(self, where: str) -> Iterator[pb.ChatMessage]:
        if isinstance(self.content, str):
            yield pb.ChatMessage(role=self.role, content=self.content)
            return
        for index, block in enumerate(self.content):
            match block:
                case _TextBlock():
                    yield pb.ChatMessage(role=self.role, content=block.text)
                case _Thinking():
                    yield pb.ChatMessage(role=self.role, reasoning=block.thinking)
                case _ToolUse():
                    name = f"{where}.content[{index}].input"
                    arguments = fields.checked_json(name, block.input, limits.MAX_TEXT_BYTES)
                    call = pb.ToolCall(id=block.id, name=block.name, arguments=arguments)
                    yield pb.ChatMessage(role=self.role, tool_calls=[call])
                case _ToolResult():
                    content = "Error: " * block.is_error + _joined(block.content)
                    yield pb.ChatMessage(
                        role="tool", content=content, tool_call_id=block.tool_use_id
                    )


class _Tool(calling.Function):
    type: Literal["custom"] = "custom"
    parameters: Object = Field(alias="input_schema")
    allowed_callers: calling.Direct = None
    # Every tool is shown and cached, and its input streams.
    cache_control: Object | None = None
    defer_loading: bool = False
    eager_input_streaming: bool = False
    input_examples: list[Any] | None = None


_AnyTool: Any = fields.by_type("custom", custom=_Tool)


class _Choice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Text = ""
    disable_parallel_tool_use: bool = False

    def to_proto(self) -> pb.ToolChoice | None:
        if self.type == "tool":
            return calling.named(self.name)
        mode = "required" if self.type == "any" else self.type
        return calling.choice(mode, not self.disable_parallel_tool_use)


class _Thought(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Body):
    type: Literal["json_schema"]
    value: Object = Field(alias="schema")


class _OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class CountBody(Sampling):
    INSTEAD: ClassVar = {"output_format": "output_config.format", "stop": "stop_sequences"}

    messages: Annotated[list[_Message], _AT_MOST]
    system: _Texts = ""
    tools: Annotated[list[_AnyTool], calling.AT_MOST] = Field(default_factory=list)
    tool_choice: _Choice = _Choice(type="auto")
    thinking: _Thought = _Thought(type="disabled")
    output_config: _OutputConfig = _OutputConfig()
    # These label the request or hint at speed or at what may be dropped, and ask nothing of it.
    metadata: Object | None = None
    cache_control: Object | None = None
    context_management: Object | None = None
    service_tier: Text = ""
    speed: Text = ""
    inference_geo: Text = ""

    def _chat(self) -> pb.Chat:
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not block.text.startswith(_BILLING)]
        given = [pb.ChatMessage(role="system", content=_joined(system))] if system else []
        for index, message in enumerate(self.messages):
            given += message.to_protos(f"messages[{index}]")
        messages, on = calling.in_turns(given), self.thinking.type != "disabled"
        begun = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        return pb.Chat(
            messages=messages if self.messages else (),
            continue_final_message=begun,
            tools=(t.to_proto(f"tools[{at}].input_schema") for at, t in enumerate(self.tools)),
            tool_choice=self.tool_choice.to_proto(),
            reasoning=pb.Reasoning(
                enabled=on,
                max_tokens=self.thinking.budget_tokens,
                effort=self.output_config.effort or "",
            ),
        )

    def request(self) -> pb.GenerateRequest:
        request = self.settings()
        request.chat.CopyFrom(self._chat())
        if wanted := self.output_config.format:
            path = "output_config.format.schema"
            request.json_schema = fields.checked_json(path, wanted.value, limits.MAX_SCHEMA_BYTES)
        return request


class MessagesBody(CountBody):
    max_tokens: Count
    stop_sequences: Annotated[list[Text], fields.at_most(limits.MAX_STOPS)] | None = None

    def request(self) -> pb.GenerateRequest:
        request = super().request()
        request.stop.extend(self.stop_sequences or ())
        return request
