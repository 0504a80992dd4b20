"""Qwen3-Coder and Qwen3.5: a tag for each argument, and strings with no quotes or escapes."""

from tokenloom.runtime.chat_formats.base import ARGUMENTS, NAME, ToolFormat
from tokenloom.runtime.chat_formats.hermes import AROUND_RESULT, MARKERS

BEFORE_NAME, AFTER_NAME, AFTER_VALUE = "<parameter=", ">\n", "\n</parameter>"
# A value of this form is a number, if its argument may be one. None of them overflows a double.
NUMBER = r"-?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?(?:[eE][+-]?(?:[01]?[0-9]{1,2}|2[0-8][0-9]))?"
# Templates write a value that is not in an array or an object as Python does.
_WORDS = {"True": "true", "False": "false", "None": "null"}
TOOLS = (
    ToolFormat(
        "qwen-xml",
        MARKERS,
        (f"<tool_call>\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",),
        opening="<tool_call>",
        syntax="xml",
        between="\n",
        around_result=AROUND_RESULT,
    ),
)


def words(kinds: frozenset[str]) -> dict[str, str]:
    """The values that are not strings, if their argument may be of these kinds, with their JSON."""
    found = {word: kind for word, kind in _WORDS.items() if kind in kinds}
    return found | {kind: kind for kind in found.values()}
