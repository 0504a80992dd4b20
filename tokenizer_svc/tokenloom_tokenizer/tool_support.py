"""Finds out by trial what a chat template does with tools."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenloom.runtime.chat_formats import TOOL_FORMATS
from tokenloom.runtime.chat_formats.base import (
    ARGUMENTS,
    ID,
    NAME,
    Message,
    ToolFormat,
)
from tokenloom.runtime.chat_formats.writing import write_calls

Render = Callable[[list[Message], list[Any]], str]  # Of messages and tools. Empty if it refuses.
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Yes"}
_SYSTEM = {"role": "system", "content": "trial_instruction"}
_PARAMETERS = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Where."}},
    "required": ["place"],
}
_NAME = "trial_tool"
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "Tries.", "parameters": _PARAMETERS},
}
_PLACES, _RESULT = ("first_place", "second_place"), "trial_result"
_CALLS = [
    {
        "id": each[0] * 9,
        "type": "function",
        "function": {"name": _NAME, "arguments": {"place": each}},
    }
    for each in _PLACES
]
_NO_TOOLS = (
    "this model's chat template cannot show tools; serve a model that can, such as "
    "HuggingFaceTB/SmolLM3-3B, or give --chat-template FILE"
)
_UNKNOWN = (
    "this model's chat template writes tool calls in a format that is not implemented; "
    f"there are {', '.join(TOOL_FORMATS)}, and --chat-template FILE can give one of those"
)


@dataclass(frozen=True)
class ToolSupport:
    format: ToolFormat | None
    problem: str  # Why there is no format.
    shows_calls: bool
    shows_several: bool  # Calls in one message.
    shows_results: bool
    marks_results: bool  # It shows one otherwise than as a user's message.
    shows_system: bool  # Also when the last message is a result.
    shows_later_system: bool  # One that is not the first message.
    alternates: bool  # It refuses a user's message that does not follow an answer.


def probe(render: Render) -> ToolSupport:
    listed = render([_USER], [_TOOL])
    one, two = (render(_history(_CALLS[:count]), [_TOOL]) for count in (1, 2))
    shows_calls = _PLACES[0] in one
    before, as_user = _history(_CALLS[:1])[:-1], _USER | {"content": _RESULT}
    found = _format(one if shows_calls else listed, shows_calls) if _NAME in listed else None
    return ToolSupport(
        format=found,
        problem="" if found else _UNKNOWN if _NAME in listed else _NO_TOOLS,
        shows_calls=shows_calls,
        shows_several=_PLACES[1] in two,
        shows_results=_RESULT in one,
        marks_results=_RESULT in one and one != render([*before, as_user], [_TOOL]),
        shows_system=_SYSTEM["content"]
        in render([_SYSTEM, *(_history(_CALLS[:1]) if shows_calls else [_USER])], [_TOOL]),
        shows_later_system=_SYSTEM["content"] in render([_USER, _ANSWER, _SYSTEM, _USER], [_TOOL]),
        alternates=not render([_USER, _USER], [_TOOL]),
    )


def _format(rendered: str, has_call: bool) -> ToolFormat | None:
    """A template that drops calls still has to tell the model how to write one."""
    for each in TOOL_FORMATS.values():
        sign = write_calls(each, _CALLS[:1]) if has_call else each.layouts[0]
        pattern = re.sub(f"[{NAME}{ID}{ARGUMENTS}]", ".{1,40}", re.escape(_bare(sign)))
        if re.search(pattern, _bare(rendered)):
            return each
    return None


def _history(calls: list[Any]) -> list[Message]:
    results = [
        {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": call["id"]}
        for call in calls
    ]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _bare(text: str) -> str:
    return re.sub(r'[\s"]', "", text)
