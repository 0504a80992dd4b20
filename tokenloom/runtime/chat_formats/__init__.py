"""How each family of models writes reasoning and tool calls. A family is one file."""

from tokenloom.runtime.chat_formats import gemma4, gpt_oss, hermes, llama3, mistral, qwen_xml
from tokenloom.runtime.chat_formats.base import THINK, ToolFormat

TOOL_FORMATS: dict[str, ToolFormat] = {
    each.name: each
    for family in (gpt_oss, gemma4, qwen_xml, mistral, hermes, llama3)
    for each in family.TOOLS
}
REASONING_FORMATS = {
    each.name: each for each in (gpt_oss.REASONING, gemma4.REASONING, mistral.REASONING, THINK)
}
