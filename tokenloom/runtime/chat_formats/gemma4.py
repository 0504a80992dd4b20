"""Gemma 4: like JSON, but names are bare, and strings lie between markers with no escapes."""

from tokenloom.runtime.chat_formats.base import ARGUMENTS, NAME, ReasoningFormat, ToolFormat

QUOTE = '<|"|>'
REASONING = ReasoningFormat(
    "gemma4", ("<channel|>", "<|channel>"), "<|channel>thought", "<channel|>"
)
TOOLS = (
    ToolFormat(
        "gemma4",
        ("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", QUOTE),
        (f"<|tool_call>call:{NAME}{ARGUMENTS}<tool_call|>",),
        opening="<|tool_call>",
        syntax="gemma",
        ending="<|tool_response>",
    ),
)
