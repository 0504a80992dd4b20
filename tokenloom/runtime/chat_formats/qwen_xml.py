"""Qwen3-Coder and Qwen3.5: a tag for each argument, and strings with no quotes or escapes."""

from tokenloom.runtime.chat_formats.base import ARGUMENTS, NAME, ToolFormat
from tokenloom.runtime.chat_formats.hermes import MARKERS

BEFORE_NAME, AFTER_NAME, AFTER_VALUE = "<parameter=", ">\n", "\n</parameter>"
# Templates write a value that is not in an array or an object as Python does.
WORDS = {"True": "true", "False": "false", "None": "null"}
TOOLS = (
    ToolFormat(
        "qwen-xml",
        MARKERS,
        (f"<tool_call>\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",),
        opening="<tool_call>",
        syntax="xml",
        between="\n",
    ),
)
