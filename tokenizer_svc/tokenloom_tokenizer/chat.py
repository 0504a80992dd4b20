"""Renders a model's chat template in a sandbox, with the names that transformers provides."""

import json
import random
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, time
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.runtime import model_files
from tokenloom.runtime.chat_formats import REASONING_FORMATS
from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.model_files import read_json
from tokenloom.runtime.tokenizer_loading import read_settings
from tokenloom_tokenizer import history
from tokenloom_tokenizer.conversation import ChatError, Conversation
from tokenloom_tokenizer.tool_support import probe

_RANDOM = "random draws"  # No template can spell this name.
_DEFAULT, _FOR_TOOLS = "default", "tool_use"  # A model may have a list of templates.
_OPEN = {"add_generation_prompt": True}
_NO_TEMPLATE = (
    "this model has no chat template; send the prompt as text, give --chat-template FILE, or serve "
    "a model that can chat, such as HuggingFaceTB/SmolLM2-135M-Instruct"
)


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


@jinja2.pass_context
def _random_choice(context: jinja2.runtime.Context, choices: Sequence[Any]) -> Any:
    """Jinja's own `random` would give a resumed stream another prompt."""
    return context[_RANDOM].choice(choices)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters.update(tojson=_to_json, random=_random_choice)
_ENVIRONMENT.globals.update(raise_exception=_refuse)
del _ENVIRONMENT.globals["lipsum"]  # It draws too.


class Clock:
    """The time as a template sees it: one that the request names, in UTC."""

    def __init__(self, stamp: str):
        """`stamp` is in ISO 8601, and empty for now."""
        now = datetime.fromisoformat(stamp) if stamp else datetime.now(UTC)
        self._now = now.replace(tzinfo=None, microsecond=0)
        self._forms: set[str] = set()

    def strftime(self, form: str) -> str:
        self._forms.add(form)
        return _written(self._now, form)

    @property
    def stamp(self) -> str:
        """The least that makes a Clock give the same again. Empty if it was never read."""
        midnight = datetime.combine(self._now, time())
        if any(_written(self._now, form) != _written(midnight, form) for form in self._forms):
            return self._now.isoformat()
        return self._now.date().isoformat() if self._forms else ""


def _written(moment: datetime, form: str) -> str:
    # The C library counts %s from the process's own time zone.
    seconds = str(int(moment.replace(tzinfo=UTC).timestamp()))
    return moment.strftime("%%".join(part.replace("%s", seconds) for part in form.split("%%")))


class ChatTemplate:
    """A template that is missing or broken fails chats, and leaves the model's other uses alone."""

    def __init__(self, folder: Path, source: str = ""):
        """`source` takes the place of the model's own template."""
        settings = read_json(folder / model_files.SPECIAL_TOKENS, optional=True) | read_settings(
            folder
        )
        if not settings.get("chat_template"):
            settings |= read_json(folder / model_files.PROCESSOR_TEMPLATE, optional=True)
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            settings |= extra
        self._names: dict[str, Any] = {"tools": None, "documents": None}
        for name, value in settings.items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                self._names[name] = spelling
        self._templates: dict[str, jinja2.Template] = {}
        self._problem = _NO_TEMPLATE
        try:
            sources = {_DEFAULT: source} if source else _sources(folder, settings)
            self._templates = {name: _ENVIRONMENT.from_string(sources[name]) for name in sources}
        except (jinja2.TemplateError, ValueError, TypeError, KeyError) as error:
            sources = {}
            self._problem = f"this model's chat template cannot be read: {first_line(error)}"
            self._problem += f" (line {line})" if (line := getattr(error, "lineno", 0)) else ""
        if source and not sources:
            raise FatalError(self._problem.replace("this model's chat template", "--chat-template"))
        every = "".join(sources.values())
        found = (each for each in REASONING_FORMATS.values() if each.markers[0] in every)
        self.reasoning = next(found, None)
        self.tools = probe(self._tried)
        prompt = self._tried([{"role": "user", "content": "Hi"}], [], enable_thinking=True).rstrip()
        self.opens_reasoning = bool(self.reasoning and prompt.endswith(self.reasoning.opening))

    def render(self, chat: Conversation, clock: Clock) -> str:
        messages, arguments = chat.messages, chat.arguments
        template = self._chosen(bool(chat.tools))
        if chat.tools or any("tool_calls" in message for message in messages):
            if chat.tools and self.tools.problem:
                raise ChatError(self.tools.problem)
            reasons = not self.tools.shows_calls and self._reasons(template, chat, clock)
            messages = history.fitted(messages, self.tools, self.reasoning if reasons else None)
            adapt = self.tools.format.adapt_tool if self.tools.format else dict
            arguments = arguments | _offering([*map(adapt, chat.tools)])
        if not chat.continued:
            return self._render(template, messages, arguments, clock)
        # As in transformers, the prompt ends where a mark after the last content comes out.
        *earlier, last = messages
        mark = f"{secrets.randbits(128):039}"
        marked = last | {"content": f"{last['content']}{mark} "}
        whole = self._render(template, [*earlier, marked], arguments, clock)
        text, found, rest = whole.rpartition(mark)
        if not found:
            raise ChatError(
                "the model's chat template leaves out the last message, so "
                "continue_final_message has nothing to go on from"
            )
        return text if rest.startswith(" ") else text.rstrip()  # The template trims content.

    def render_plainly(self, messages: list[Any], arguments: dict[str, Any]) -> str:
        """For a model that takes its texts as messages, of any roles. Its clock stands still."""
        arguments = {"add_generation_prompt": False} | arguments
        return self._render(self._chosen(False), messages, arguments, Clock("2000-01-01"))

    def _reasons(self, template: jinja2.Template, chat: Conversation, clock: Clock) -> bool:
        """Whether the template leaves the model to write its own reasoning in this chat."""
        if not self.reasoning or self.reasoning.answer_opening:
            return False
        first = chat.messages[: chat.turns[0] + 1]
        prompt = self._render(template, first, chat.arguments | _OPEN, clock)
        return not prompt.rstrip().endswith(self.reasoning.closing)

    def _chosen(self, for_tools: bool) -> jinja2.Template:
        name = _FOR_TOOLS if for_tools and _FOR_TOOLS in self._templates else _DEFAULT
        if name not in self._templates:
            raise ChatError(self._problem)
        return self._templates[name]

    def _tried(self, messages: list[Any], tools: list[Any], **arguments: Any) -> str:
        arguments |= _offering(tools) | _OPEN
        try:
            return self._render(self._chosen(for_tools=True), messages, arguments, Clock(""))
        except ChatError:
            return ""

    def _render(
        self,
        template: jinja2.Template,
        messages: list[Any],
        arguments: dict[str, Any],
        clock: Clock,
    ) -> str:
        own = {"messages": messages, "strftime_now": clock.strftime, _RANDOM: random.Random(0)}
        try:
            return template.render(self._names | arguments | own)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = first_line(error)[:500]
            raise ChatError(f"the model's chat template refused the chat: {reason}") from error


def _offering(tools: list[Any]) -> dict[str, Any]:
    """SmolLM3's first template, which GGUF files still have, knows only the second name."""
    return {"tools": tools, "xml_tools": tools} if tools else {}


def _sources(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    path, configured = folder / model_files.CHAT_TEMPLATE, settings.get("chat_template")
    if path.is_file():
        configured = path.read_text(encoding="utf-8-sig")
    listed = configured if isinstance(configured, list) else []
    named = {each["name"]: each["template"] for each in listed} or {_DEFAULT: configured}
    used = {name: named.get(name) for name in (_DEFAULT, _FOR_TOOLS)}
    return {name: source for name, source in used.items() if source and isinstance(source, str)}
