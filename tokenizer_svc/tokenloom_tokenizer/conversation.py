"""A chat as its template is given it, and the turns that it can lose."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from google.protobuf.struct_pb2 import ListValue, Struct

from tokenloom.runtime.chat_formats.base import Message
from tokenloom.runtime.errors import first_line, quoted
from tokenloom.v1.generation_pb2 import Chat, ChatMessage, Reasoning, Tool, ToolCall

_INSTRUCTIONS = ("system", "developer")
_MOST_VALUES, _DEEPEST = 1 << 18, 64  # Of the arguments, which a template may write out again.
_NO_PARAMETERS = '{"type": "object", "properties": {}}'
# The efforts that templates know, for those that they do not.
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
Mask = Callable[[str], str]


class Masks(NamedTuple):
    """Each hides what the one before it does, and more."""

    special: Mask  # The tokens that the tokenizer marks as special.
    calls: Mask  # The markers of tool calls.
    every: Mask  # Those of reasoning.


class ChatError(Exception):
    """The chat cannot become a prompt. The message is for the caller."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any]
    arguments: dict[str, Any]
    continued: bool  # The prompt is to end inside the last message.

    @classmethod
    def read(cls, chat: Chat, masks: Masks) -> "Conversation":
        """Every string of the caller's passes through a mask."""
        allowed = iter(range(_MOST_VALUES))
        arguments = _reasoning(chat.reasoning) | _arguments(chat, masks.special, allowed)
        if chat.tools and "tools" in arguments:
            raise ChatError("the template's arguments may not set 'tools' in a chat that has tools")
        if "messages" in arguments:
            raise ChatError("the template's arguments may not set 'messages'")
        continued = chat.continue_final_message or bool(arguments.get("continue_final_message"))
        if continued and arguments.get("add_generation_prompt"):
            raise ChatError(
                "continue_final_message goes on with the last message and add_generation_prompt "
                "opens a new one; remove one of them"
            )
        arguments = {"add_generation_prompt": not continued} | arguments
        tools = [_tool(tool, masks.every, allowed) for tool in chat.tools]
        return cls(list(_messages(chat, masks, allowed)), tools, arguments, continued)

    @cached_property
    def turns(self) -> list[int]:
        """Where each begins. A turn is a user's message and what follows, up to the next."""
        roles = [message["role"] for message in self.messages]
        spoken = [index for index, role in enumerate(roles) if role not in _INSTRUCTIONS] or [0]
        user = "user" if "user" in roles else roles[spoken[0]]
        return [spoken[0], *(index for index in spoken[1:] if roles[index] == user)]

    def without(self, turns: int) -> "Conversation":
        """Less that many of the oldest turns. System messages stay, wherever they are."""
        start = self.turns[turns]
        older = [message for message in self.messages[:start] if message["role"] in _INSTRUCTIONS]
        return replace(self, messages=older + self.messages[start:])


def _messages(chat: Chat, masks: Masks, allowed: Iterator[int]) -> Iterator[Message]:
    """The caller's own instructions and answers may hold markers. What others wrote may not."""
    own = dict.fromkeys(_INSTRUCTIONS, masks.special)
    own["assistant"] = masks.calls if chat.tools else masks.special
    called: dict[str, str] = {}
    for given in chat.messages:
        called |= {call.id: call.name for call in given.tool_calls}
        content = own.get(given.role, masks.every)(given.content)
        message: Message = {"role": masks.special(given.role), "content": content}
        message |= {name: masks.every(text) for name, text in _texts(given, called) if text}
        if given.tool_calls:
            message["tool_calls"] = [_call(call, masks.every, allowed) for call in given.tool_calls]
        yield message


def _texts(message: ChatMessage, called: dict[str, str]) -> Iterator[tuple[str, str]]:
    result_of = called.get(message.tool_call_id, "") if message.role == "tool" else ""
    yield "name", message.name or result_of
    yield "tool_call_id", message.tool_call_id
    yield "reasoning_content", message.reasoning


def _tool(tool: Tool, mask: Mask, allowed: Iterator[int]) -> dict[str, Any]:
    try:
        parameters = _plain(json.loads(tool.parameters or _NO_PARAMETERS), mask, allowed)
        if not isinstance(parameters, dict):
            raise ValueError("they must be a JSON object")
    except (ValueError, RecursionError) as error:
        where = f"the parameters of the tool {quoted(tool.name)}"
        raise ChatError(f"{where} cannot be read: {first_line(error)}") from None
    function = {"name": mask(tool.name), "description": mask(tool.description)}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _call(call: ToolCall, mask: Mask, allowed: Iterator[int]) -> dict[str, Any]:
    try:
        arguments = _plain(json.loads(call.arguments or "{}"), mask, allowed)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):  # Agents send back a call that was cut, to have it mended.
        arguments = {"INVALID_JSON": mask(call.arguments)}
    function = {"name": mask(call.name), "arguments": arguments}
    return {"id": mask(call.id), "type": "function", "function": function}


def _reasoning(wanted: Reasoning) -> dict[str, Any]:
    """As the template's arguments."""
    if not wanted.ListFields():
        return {}
    on = wanted.enabled if wanted.HasField("enabled") else wanted.effort != "none"
    effort = wanted.effort if on else "none"
    named = {"reasoning_effort": _EFFORTS.get(effort, effort)} if effort else {}
    return {"enable_thinking": on} | named


def _arguments(chat: Chat, mask: Mask, allowed: Iterator[int]) -> dict[str, Any]:
    try:
        given = json.loads(text) if (text := chat.template_args_json) else chat.template_args
        arguments = _plain(given, mask, allowed)
    except (ValueError, RecursionError) as error:
        raise ChatError(f"the template's arguments cannot be read: {first_line(error)}") from None
    if not isinstance(arguments, dict):
        raise ChatError("the template's arguments must be a JSON object")
    return arguments


def _plain(
    value: Any, mask: Mask, allowed: Iterator[int], depth: int = 0, in_struct: bool = False
) -> Any:
    """Each value takes one from `allowed`."""
    if next(allowed, None) is None or depth > _DEEPEST:
        raise ValueError(f"the limit is {_MOST_VALUES} values, nested {_DEEPEST} deep")
    match value:
        case str():
            return _text(value, mask)
        case float() if in_struct and value.is_integer():
            return int(value)  # A Struct holds every number as a double.
        case dict() | Struct():
            # A Struct's own order differs from one process to the next.
            keys = sorted(value.keys()) if (in_struct := isinstance(value, Struct)) else value
            return {
                _text(key, mask): _plain(value[key], mask, allowed, depth + 1, in_struct)
                for key in keys
            }
        case list() | ListValue():
            return [_plain(item, mask, allowed, depth + 1, in_struct) for item in value]
    return value


def _text(value: str, mask: Mask) -> str:
    value.encode()  # JSON can spell half of a surrogate pair, which is not text.
    return mask(value)
