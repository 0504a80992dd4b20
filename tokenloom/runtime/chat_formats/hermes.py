"""JSON between tags: Hermes, Qwen2.5, Qwen3 and SmolLM3."""

from tokenloom.runtime.chat_formats.base import ARGUMENTS, NAME, ToolFormat

MARKERS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
AROUND_RESULT = ("<tool_response>\n", "\n</tool_response>")
TOOLS = (
    ToolFormat(
        "hermes",
        MARKERS,
        (f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>',),
        opening="<tool_call>",
        between="\n",
        around_result=AROUND_RESULT,
    ),
)
