"""The grammar of an answer's tool calls. Only the checker process imports it."""

import contextlib
import json
import re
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

_Schema = dict[str, Any]
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_PLAIN_NAME = re.compile(r"[\w .-]+")
_GAP = r"/\n{1,2}/"
# A model that wants to talk after a call may write this much, which is dropped, and then ends.
# Given only the choice of a call or the end, it would make the same call again and again.
_STRAY_WORD = r"/ ?[^\s<\[{]{1,16}/"


def calls_grammar(toolset: Toolset, grammars: Grammars) -> tuple[str, Kinds]:
    """A tool that is not strict is held to less, if its schema cannot be enforced.

    Raises GrammarError.
    """

    def compiled(schemas: dict[CallableTool, _Schema]) -> tuple[str, Kinds]:
        grammar, kinds = _CallsBuilder(toolset, grammars).grammar(schemas)
        grammars.compiled(grammar)
        return grammar, kinds

    def wanted(tool: CallableTool) -> _Schema:
        if not tool.parameters:
            return {"properties": {}}
        if toolset.loose and not tool.strict:
            return _only_types(tool.parameters)
        schema: _Schema = translation.parsed(tool.parameters)
        return schema

    def enforceable(tool: CallableTool) -> _Schema:
        try:
            compiled({tool: (schema := wanted(tool))})
        except (GrammarError, RecursionError) as error:
            if not tool.strict:
                return _only_types(tool.parameters)
            problem = error if isinstance(error, GrammarError) else "it is nested too deeply"
            raise GrammarError(f"{quoted(tool.name)} is strict, and {problem}") from None
        return schema

    with contextlib.suppress(GrammarError, RecursionError):
        return compiled({tool: wanted(tool) for tool in toolset.tools})
    return compiled({tool: enforceable(tool) for tool in toolset.tools})


def _only_types(parameters: str) -> _Schema:
    """Any object whose declared arguments have their types. Some formats are read by those."""
    declared, kept = json.loads(parameters).get("properties"), {}
    for name, schema in declared.items() if isinstance(declared, dict) else ():
        if (
            isinstance(schema, dict)
            and schema.get("type") in _TYPES
            and _PLAIN_NAME.fullmatch(name)
        ):
            kept[name] = {"type": schema["type"]}
    return {"properties": kept, "additionalProperties": True}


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

    def grammar(self, schemas: dict[CallableTool, _Schema]) -> tuple[str, Kinds]:
        tools, rules, choices = self._format, self._rules, []
        for (name, _, strict), schema in schemas.items():
            builder = self.arguments[name] = SYNTAXES[tools.syntax](rules, self._spell, schema)
            rule = builder.build(builder.root)
            if strict and builder.unenforced:
                raise GrammarError(builder.unenforced)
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
        productive = rules.productive()
        for builder in self.arguments.values():
            builder.check(builder.root, productive)
        kinds = {name: builder.kinds for name, builder in self.arguments.items()}
        return self._header() + rules.text(start, productive), kinds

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
