"""Writes calls as a family does, for a template that leaves them out of the history."""

import json
from collections.abc import Sequence
from typing import Any

from tokenloom.runtime.chat_formats import gemma4, qwen_xml
from tokenloom.runtime.chat_formats.base import ARGUMENTS, ID, NAME, Message, ToolFormat


def write_calls(tools: ToolFormat, calls: Sequence[Message]) -> str:
    head, tail = tools.layouts[0].split(ARGUMENTS)
    written = []
    for call in calls:
        holes = {ord(NAME): call["function"]["name"], ord(ID): call["id"]}
        arguments = _SYNTAXES[tools.syntax](call["function"]["arguments"])
        written.append(head.translate(holes) + arguments + tail.translate(holes))
    return tools.before[0] + (tools.between or "").join(written) + tools.after


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _xml(arguments: dict[str, Any]) -> str:
    return "".join(
        f"{qwen_xml.BEFORE_NAME}{name}{qwen_xml.AFTER_NAME}"
        f"{_json(value) if isinstance(value, dict | list) else value}{qwen_xml.AFTER_VALUE}\n"
        for name, value in arguments.items()
    )


def _gemma(value: Any) -> str:
    match value:
        case str():
            return gemma4.QUOTE + value + gemma4.QUOTE
        case list():
            return f"[{','.join(map(_gemma, value))}]"
        case dict():
            return "{" + ",".join(f"{name}:{_gemma(each)}" for name, each in value.items()) + "}"
    return _json(value)


_SYNTAXES = {"json": _json, "xml": _xml, "gemma": _gemma}
