"""Finds out by trial what a chat template does with tools, and makes up for what it leaves out."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tokenloom.runtime.chat_formats import TOOL_FORMATS
from tokenloom.runtime.chat_formats.base import (
    ARGUMENTS,
    ID,
    NAME,
    Message,
    ReasoningFormat,
    ToolFormat,
)
from tokenloom.runtime.chat_formats.writing import write_calls

Render = Callable[[list[Message], list[Any]], str]  # Of messages and tools. Empty if it refuses.
_USER = {"role": "user", "content": "Hello"}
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
_ADVICE = "serve a model that can, such as HuggingFaceTB/SmolLM3-3B, or give --chat-template FILE"


@dataclass(frozen=True)
class ToolSupport:
    format: ToolFormat | None
    problem: str = ""  # Why there is no format.
    shows_calls: bool = False
    shows_several: bool = False  # Calls in one message.
    shows_results: bool = False
    shows_later_system: bool = False  # A system message that is not the first message.

    def fitted(self, messages: list[Message], reasoning: ReasoningFormat | None) -> list[Message]:
        """The history in a shape of which the template shows every call, result and instruction.

        `reasoning` is written before each call that is written back. Without that, even an empty
        one, SmolLM3 does not take the call for its own, and makes it again.
        """
        if not (tools := self.format):
            return messages
        several = self.shows_several if self.shows_calls else tools.between is not None
        fitted: list[Message] = []
        for message in map(tools.adapt, messages if several else _one_call_each(messages)):
            if "tool_calls" in message and not self.shows_calls:
                written = write_calls(tools, message.pop("tool_calls"))
                message["content"] = "\n".join(filter(None, (message["content"], written)))
                if reasoning and reasoning.closing not in message["content"]:
                    thought = message.pop("reasoning_content", "")
                    before = f"{reasoning.opening}\n{thought}\n{reasoning.closing}\n"
                    message["content"] = before + "\n" * bool(thought) + message["content"]
            elif message["role"] == "tool" and not self.shows_results:
                message["role"] = "user"
            elif message["role"] == "system" and fitted and not self.shows_later_system:
                if fitted[-1]["role"] == "system":
                    message["content"] = f"{fitted.pop()['content']}\n{message['content']}"
                else:
                    message["role"] = "user"
            fitted.append(message)
        return fitted


def probe(render: Render) -> ToolSupport:
    if _NAME not in (listed := render([_USER], [_TOOL])):
        return ToolSupport(None, f"this model's chat template cannot show tools; {_ADVICE}")
    one, two = (render(_history(_CALLS[:count]), [_TOOL]) for count in (1, 2))
    shows_calls = _PLACES[0] in one
    later = _RESULT in render([_USER, {"role": "system", "content": _RESULT}], [_TOOL])
    for each in TOOL_FORMATS.values():
        # A template that drops calls still has to tell the model how to write one.
        sign = write_calls(each, _CALLS[:1]) if shows_calls else each.layouts[0]
        pattern = re.sub(f"[{NAME}{ID}{ARGUMENTS}]", ".{1,40}", re.escape(_bare(sign)))
        if re.search(pattern, _bare(one if shows_calls else listed)):
            return ToolSupport(each, "", shows_calls, _PLACES[1] in two, _RESULT in one, later)
    problem = (
        "this model's chat template writes tool calls in a format that is not implemented; "
        f"there are {', '.join(TOOL_FORMATS)}, and --chat-template FILE can give one of those"
    )
    return ToolSupport(None, problem)


def _history(calls: list[Any]) -> list[Message]:
    results = [
        {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": call["id"]}
        for call in calls
    ]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _bare(text: str) -> str:
    return re.sub(r'[\s"]', "", text)


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls become successive ones, each followed by its result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[at:]))
        at += len(results)
        by_call: dict[str | None, list[Message]] = {}
        for result in results:
            by_call.setdefault(result.get("tool_call_id"), []).append(result)
        for call in calls:
            yield message | {"tool_calls": [call]}
            if answers := by_call.get(call["id"]) or by_call.get(None):
                yield answers.pop(0)
            message = {"role": message["role"], "content": ""}
        yield from (result for rest in by_call.values() for result in rest)
