"""gpt-oss: reasoning, text and a call are each a message on a channel."""

import copy
import json
from typing import Any

from tokenloom.runtime.chat_formats.base import (
    ARGUMENTS,
    NAME,
    Message,
    ReasoningFormat,
    ToolFormat,
)

_MARKERS = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>")
REASONING = ReasoningFormat(
    "gpt-oss",
    _MARKERS,
    "<|channel|>analysis<|message|>",
    "<|end|>",
    before_closing="",
    next_message="<|start|>assistant",
    answer_opening="<|channel|>final<|message|>",
    remark_opening="<|channel|>commentary<|message|>",
)


def _adapt(message: Message) -> Message:
    """The template has room for one text beside a call, and calls reasoning `thinking`."""
    if not (reasoning := message.get("reasoning_content")):
        return message
    return message | {"thinking": reasoning} | ({"content": ""} if "tool_calls" in message else {})


def _adapt_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The template takes the default of a choice for a string."""
    tool = copy.deepcopy(tool)
    properties = tool["function"]["parameters"].get("properties")
    for each in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(each, dict) and each.keys() & {"enum", "oneOf"}
        if is_choice and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"])
    return tool


_TO, _CHANNEL = f" to=functions.{NAME}", "<|channel|>commentary"
TOOLS = (
    ToolFormat(
        "gpt-oss",
        _MARKERS,
        tuple(
            f"{header}{kind}<|message|>{ARGUMENTS}"
            for header in (_TO + _CHANNEL, _CHANNEL + _TO)
            for kind in (" json", " <|constrain|>json", "")
        ),
        between=None,
        ending="<|call|>",
        adapt=_adapt,
        adapt_tool=_adapt_tool,
    ),
)
