"""Llama 3.1 to 3.3: the whole answer is one call, as JSON."""

from tokenloom.runtime.chat_formats.base import ARGUMENTS, NAME, ToolFormat

TOOLS = (
    ToolFormat(
        "llama3",
        ("<|python_tag|>", "<|eom_id|>"),
        (
            f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
            f'{{"name":"{NAME}","parameters":{ARGUMENTS}}}',
            f'{{"type": "function", "name": "{NAME}", "parameters": {ARGUMENTS}}}',
        ),
        opening="<|python_tag|>",
        before=("", "<|python_tag|>"),
        between=None,
        ending="<|eom_id|>",
    ),
)
