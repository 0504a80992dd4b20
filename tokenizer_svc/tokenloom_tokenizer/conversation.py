"""A chat as its template is given it, and the turns that it can lose."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from google.protobuf.struct_pb2 import ListValue, Struct

from tokenloom.runtime.errors import first_line
from tokenloom.v1.generation_pb2 import Chat

_INSTRUCTIONS = ("system", "developer")
_MOST_VALUES, _DEEPEST = 1 << 18, 64  # Of the arguments, which a template may write out again.
Mask = Callable[[str], str]


class ChatError(Exception):
    """The chat cannot become a prompt. The message is for the caller."""


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]
    arguments: dict[str, Any]
    continued: bool  # The prompt is to end inside the last message.

    @classmethod
    def read(cls, chat: Chat, mask: Mask) -> "Conversation":
        """Every string of the caller's passes through `mask`."""
        arguments = _arguments(chat, mask)
        if "messages" in arguments:
            raise ChatError("the template's arguments may not set 'messages'")
        continued = chat.continue_final_message or bool(arguments.get("continue_final_message"))
        if continued and arguments.get("add_generation_prompt"):
            raise ChatError(
                "continue_final_message goes on with the last message and add_generation_prompt "
                "opens a new one; remove one of them"
            )
        messages = [
            {"role": mask(message.role), "content": mask(message.content)}
            | ({"name": mask(message.name)} if message.name else {})
            for message in chat.messages
        ]
        return cls(messages, {"add_generation_prompt": not continued} | arguments, continued)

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


def _arguments(chat: Chat, mask: Mask) -> dict[str, Any]:
    try:
        given = json.loads(text) if (text := chat.template_args_json) else chat.template_args
        arguments = _plain(given, mask, iter(range(_MOST_VALUES)))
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
