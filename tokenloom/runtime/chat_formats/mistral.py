"""Mistral: a JSON list up to Nemo, and since then a marker before each call."""

import hashlib
from dataclasses import replace

from tokenloom.runtime.chat_formats.base import (
    ARGUMENTS,
    ID,
    NAME,
    Message,
    ReasoningFormat,
    ToolFormat,
)

REASONING = ReasoningFormat("mistral", ("[/THINK]", "[THINK]"), "[THINK]", "[/THINK]", "")


def _short(call_id: str) -> str:
    """The templates refuse any id but nine letters and digits."""
    fits = len(call_id) == 9 and call_id.isalnum()
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _adapt(message: Message) -> Message:
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in calls]}
    return message


_PLAIN = ToolFormat(
    "mistral",
    ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    (f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",),
    opening="[TOOL_CALLS]",
    adapt=_adapt,
)
_WITH_ID = f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}"
_ITEM = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}'
TOOLS = (
    _PLAIN,
    replace(_PLAIN, name="mistral-ids", layouts=(_WITH_ID, *_PLAIN.layouts)),
    replace(
        _PLAIN,
        name="mistral-list",
        layouts=(f'{_ITEM}, "id": "{ID}"}}', f"{_ITEM}}}"),
        before=("[TOOL_CALLS][", "[TOOL_CALLS] ["),
        between=", ",
        after="]",
    ),
)
