"""What a chat's tools and reasoning settings mean, and which of them are refused."""

import copy
import re

from tokenloom.runtime.chat_formats.base import NAME_PATTERN
from tokenloom.runtime.errors import quoted
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.errors import bad_field

# The tokens that the model may reason for. None: as many as it likes.
EFFORTS = {
    "none": 0,
    "minimal": 128,
    "low": 512,
    "medium": 2048,
    "high": 8192,
    "xhigh": None,
    "max": None,
}
_NAME = re.compile(NAME_PATTERN)


def callable_tools(chat: pb.Chat) -> list[pb.Tool]:
    choice, names = chat.tool_choice, set(chat.tool_choice.names)
    if choice.mode == pb.TOOL_MODE_NONE:
        return []
    return [tool for tool in chat.tools if tool.name in names or not names]


def is_bound(request: pb.GenerateRequest) -> bool:
    """Whether a grammar may come to hold the answer."""
    return request.HasField("format") or bool(callable_tools(request.chat))


def prompted(request: pb.GenerateRequest) -> pb.Chat:
    """A model that may call tools is told of the format. Held to it unawares, it calls again."""
    chat, field = request.chat, request.WhichOneof("format")
    if not (field and callable_tools(chat)):
        return chat
    kind = (
        "JSON that is valid for this schema"
        if field == "json_schema"
        else "text that matches this regex"
    )
    told = f"When you have what you need, answer with only {kind}: {getattr(request, field)}"
    chat = copy.deepcopy(chat)
    if chat.messages[0].role == "system":
        chat.messages[0].content += f"\n\n{told}"
    else:
        chat.messages.insert(0, pb.ChatMessage(role="system", content=told))
    return chat


def check_tools(field: str, chat: pb.Chat) -> None:
    limits.at_most(f"{field}.tools", len(chat.tools), "tools", limits.MAX_TOOLS)
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        where, name = f"{field}.tools[{index}]", quoted(tool.name)
        if len(tool.name) > limits.MAX_TOOL_NAME_CHARACTERS or not _NAME.fullmatch(tool.name):
            allowed = f"1 to {limits.MAX_TOOL_NAME_CHARACTERS} letters, digits and _ - . : /"
            raise bad_field(where, f"has the name {name}; a name is {allowed}")
        if tool.name in names:
            raise bad_field(where, f"has the name {name}, as an earlier tool has")
        names.add(tool.name)
        size = len(tool.parameters.encode())
        limits.at_most(where, size, "bytes of schema", limits.MAX_SCHEMA_BYTES)
    where, choice = f"{field}.tool_choice", chat.tool_choice
    if choice.mode not in pb.ToolMode.values():
        raise bad_field(where, f"has the mode {choice.mode}, which is not implemented")
    if (unknown := next((name for name in choice.names if name not in names), None)) is not None:
        raise bad_field(where, f"names {quoted(unknown)}, which is not among the tools")
    if choice.mode == pb.TOOL_MODE_REQUIRED and not names:
        raise bad_field(where, "requires a call, and there are no tools")


def check_calls(where: str, message: pb.ChatMessage) -> None:
    if message.tool_calls and message.role != "assistant":
        raise bad_field(where, "has tool calls, which only an assistant's message may have")
    if not all(call.name for call in message.tool_calls):
        raise bad_field(where, "has a tool call with no name")


def check_reasoning(field: str, wanted: pb.Reasoning) -> None:
    if wanted.effort and wanted.effort not in EFFORTS:
        problem = f"is {quoted(wanted.effort)}; it must be one of {', '.join(EFFORTS)}"
        raise bad_field(f"{field}.reasoning.effort", problem)


def check_continued(chat: pb.Chat) -> None:
    if chat.tool_choice.mode == pb.TOOL_MODE_REQUIRED:
        problem = "requires a call, so the last message cannot be continued; remove one of them"
        raise bad_field("chat.tool_choice", problem)
