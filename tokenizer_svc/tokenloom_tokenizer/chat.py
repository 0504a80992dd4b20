"""Renders a model's chat template in a sandbox, with the names that transformers provides."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from google.protobuf.json_format import MessageToDict
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.runtime.checkpoint import read_json
from tokenloom.runtime.errors import first_line
from tokenloom.v1.generation_pb2 import Chat


class ChatError(Exception):
    """The chat cannot become a prompt. The message is for the caller."""


class _GenerationTag(Extension):
    """`{% generation %}` marks what to train on, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML.


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=lambda form: time.strftime(form))


class ChatTemplate:
    """A template that is missing or broken fails chats, and leaves the model's other uses alone."""

    def __init__(self, folder: Path):
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        self._names: dict[str, Any] = {
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        for name, value in settings.items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                self._names[name] = spelling
        self._template: jinja2.Template | None = None
        self._problem = "this model has no chat template; send the prompt as text instead"
        try:
            if source := _source(folder / "chat_template.jinja", settings.get("chat_template")):
                self._template = _ENVIRONMENT.from_string(source)
        except (jinja2.TemplateError, ValueError, TypeError, KeyError) as error:
            self._problem = f"this model's chat template cannot be read: {first_line(error)}"

    def render(self, chat: Chat, mask: Callable[[str], str]) -> str:
        """Every string of the caller's passes through `mask`."""
        if not self._template:
            raise ChatError(self._problem)
        messages = [{"role": mask(m.role), "content": mask(m.content)} for m in chat.messages]
        try:
            arguments = _masked(MessageToDict(chat.template_args), mask)
            return self._template.render(self._names | arguments | {"messages": messages})
        except Exception as error:  # A template is a program, and can raise anything.
            reason = first_line(error)[:500]
            raise ChatError(f"the model's chat template refused the chat: {reason}") from error


def _source(path: Path, configured: Any) -> str | None:
    if path.is_file():
        return path.read_text(encoding="utf-8-sig")
    if isinstance(configured, list):
        return next((each["template"] for each in configured if each["name"] == "default"), None)
    return configured if isinstance(configured, str) else None


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    match value:
        case str():
            return mask(value)
        case dict():
            return {mask(key): _masked(item, mask) for key, item in value.items()}
        case list():
            return [_masked(item, mask) for item in value]
        case float() if value.is_integer():
            return int(value)  # A Struct holds every number as a double.
    return value
