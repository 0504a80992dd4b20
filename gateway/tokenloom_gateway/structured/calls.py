"""The grammar of an answer's tool calls. Only the checker process imports it."""

from collections.abc import Sequence
from typing import Any

from tokenloom.runtime import repeats
from tokenloom.runtime.chat_formats import TOOL_FORMATS
from tokenloom.runtime.chat_formats.base import ARGUMENTS, ID, ID_PATTERN, NAME, split_at
from tokenloom.runtime.errors import quoted
from tokenloom.runtime.grammars import GrammarError, Grammars
from tokenloom_gateway.structured import lark, translation
from tokenloom_gateway.structured.arguments import SYNTAXES, JsonArguments
from tokenloom_gateway.structured.checkers import CallableTool, Kinds, Toolset

_NO_ARGUMENTS: dict[str, Any] = {"properties": {}}
_ANY_ARGUMENTS: dict[str, Any] = {}
_GAP = r"/\n{1,2}/"
# A model that wants to talk after a call may write one word, which is dropped and ends the answer.
# Given only the choice of a call or the end, it would make the same call again and again.
_STRAY_WORD = r"/ ?[^\s<\[{]{1,16}/"


def calls_grammar(toolset: Toolset, grammars: Grammars) -> tuple[str, Kinds]:
    """A tool that is not strict takes any object, if its schema cannot be enforced.

    Raises GrammarError.
    """
    schemas = {tool.name: _schema(tool, toolset, grammars) for tool in toolset.tools}
    return _CallsBuilder(toolset, grammars).grammar(schemas)


def _schema(tool: CallableTool, toolset: Toolset, grammars: Grammars) -> dict[str, Any]:
    try:
        if not tool.parameters:
            return _NO_ARGUMENTS
        if toolset.loose and not tool.strict:
            return _ANY_ARGUMENTS
        schema: dict[str, Any] = translation.parsed(tool.parameters)
        builder = _CallsBuilder(toolset, grammars)
        grammars.compiled(builder.grammar({tool.name: schema})[0])
        if tool.strict and (lapse := builder.arguments[tool.name].lapse):
            raise GrammarError(lapse)
        return schema
    except (GrammarError, RecursionError) as error:
        if not tool.strict:
            return _ANY_ARGUMENTS
        problem = error if isinstance(error, GrammarError) else "it is nested too deeply"
        raise GrammarError(f"{quoted(tool.name)} is strict, and {problem}") from None


class _CallsBuilder:
    def __init__(self, toolset: Toolset, grammars: Grammars):
        self.arguments: dict[str, JsonArguments] = {}
        self._format = TOOL_FORMATS[toolset.format]
        self._single = toolset.single or self._format.between is None
        self._rules = lark.Rules()
        index, markers = grammars.index().json_tokens.index, dict(toolset.markers)
        self._ends_itself = markers.get(self._format.ending) in grammars.end_tokens
        # The others are text to llguidance, which writes them with their own tokens where it can.
        self._controls = {text: id_ for text, id_ in markers.items() if not index.is_text(id_)}

    def grammar(self, schemas: dict[str, Any]) -> tuple[str, Kinds]:
        tools, rules, choices = self._format, self._rules, []
        for name, schema in schemas.items():
            builder = self.arguments[name] = SYNTAXES[tools.syntax](rules, self._spell, schema)
            rule = builder.build(builder.root)
            for layout in tools.layouts:
                head, tail = layout.replace(NAME, name).split(ARGUMENTS)
                choices.append(f"{self._spell(head)} {rule} {self._spell(tail)}")
        call, ends = rules.rule(choices), ["", self._spell(tools.ending * (not self._ends_itself))]
        if self._single:
            calls = call
        elif tools.after:
            calls = f"{call} ({self._spell(tools.between or '')} {call})*"
        else:
            gap, stray = f"{rules.terminal(_GAP)}?", rules.terminal(_STRAY_WORD)
            calls, ends = f"{call} ({gap} {call})* {gap}", [*ends, stray]
        start = f"{self._either(tools.before)} {calls} {self._spell(tools.after)}"
        start = rules.rule([f"{start} {end}" for end in ends])
        kinds = {name: builder.kinds for name, builder in self.arguments.items()}
        return self._header() + rules.text(start, rules.productive()), kinds

    def _either(self, texts: Sequence[str]) -> str:
        return "(" + " | ".join(self._spell(text) or '""' for text in texts) + ")"

    def _spell(self, text: str) -> str:
        expressions = (
            f"<[{self._controls[piece]}]>"
            if piece in self._controls
            else f" /{ID_PATTERN}/ ".join(map(lark.literal, piece.split(ID)))
            for piece in split_at(tuple(self._controls), text)
        )
        return " ".join(map(self._rules.terminal, expressions))

    def _header(self) -> str:
        if not any(each.guarded and each.may_repeat for each in self.arguments.values()):
            return ""
        places: list[repeats.Place] = []
        roots = {}
        for name, builder in self.arguments.items():
            roots[name] = first = len(places)
            for place in builder.places(builder.root):
                named = {key: [first + at for at in each] for key, each in place.named.items()}
                others = [first + at for at in place.others]
                places.append(place._replace(named=named, others=others))
        return repeats.header(places, repeats.Calls(self._format.head_pattern, roots))
