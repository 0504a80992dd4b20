"""The grammar of a tool's arguments, in each of the syntaxes that families write them in."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain

from tokenloom.runtime.chat_formats import gemma4, qwen_xml
from tokenloom.runtime.errors import quoted
from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.structured import keywords, lark, numbers, patterns, productions
from tokenloom_gateway.structured.productions import Entry, Value, raw_terminal
from tokenloom_gateway.structured.shapes import ANYTHING, KINDS, NUMBERS, Goal, Shape, Span

Spell = Callable[[str], str]  # Gives the symbols for a text that may hold markers.
_OPENS_UP = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
_UNICODE = r"u(?:[0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})"
_PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ANY_STRING = rf'"\"" /(?:{patterns.CHARACTER}|\x7f|\\(?:\/|{_UNICODE}|{_PAIR}))*/ "\""'
_CONTAINERS = Shape(frozenset({"array", "object"}))
_NOT_STRING = Shape(KINDS - {"string"})


def _without(end: str) -> str:
    """The strings that do not hold `end`, whose first character it has only once.

    Written as a negation, it would make llguidance count through every bounded length.
    """
    first, *rest = (rf"\x{{{ord(character):x}}}" for character in end)
    after_first = "|".join(
        f"{''.join(rest[:at])}(?:[^{first}{each}][^{first}]*)?" for at, each in enumerate(rest)
    )
    return f"/[^{first}]*(?:{first}(?:{after_first}))*/"


class JsonArguments(productions.JsonBuilder):
    """Unlike a format, it takes properties in any order, since the model has seen the schema."""

    guarded = True  # Whether the repeat guard can follow the syntax.

    def __init__(self, rules: lark.Rules, spell: Spell, schema: dict[str, object]):
        super().__init__(rules)
        self.kinds: dict[str | None, frozenset[str]] = {}  # Only if the reader needs them.
        self._spell = spell
        self.root: Goal = (keywords.read(schema), Shape(frozenset({"object"})))
        # A function fails on an argument that it does not have, whatever its schema allows.
        self._closed = "properties" in schema and not schema.keys() & _OPENS_UP
        self._has_sets = "uniqueItems" in repr(schema)  # Their items must have one spelling each.

    @property
    def unenforced(self) -> str:
        """Empty if all of the schema is enforced."""
        if not self.guarded and any(value.unique for value in self._values.values()):
            return "uniqueItems cannot be enforced in this model's format of tool calls"
        return ""

    def _rule(self, goal: Goal, pointer: str) -> str:
        rule = super()._rule(goal, pointer)
        self._values[goal].closed = self._closed and goal is self.root
        return rule

    def _string(self, shape: Shape) -> str | None:
        plain = productions.string_terminal(shape)
        unbound = plain == productions.string_terminal(ANYTHING) and not self._has_sets
        return _ANY_STRING if unbound else plain

    def _separator(self, value: Value) -> str:
        return self._rules.terminal(productions.COMMA)

    def _listed(self, entries: list[Entry], count: Span, value: Value) -> list[str]:
        if not self.guarded and count.least > 1 and entries and entries[-1].times.most > 1:
            raise GrammarError("minProperties cannot be enforced in this model's format of calls")
        if count != Span() or not 1 < len(entries) <= lark.MOST_UNORDERED:
            return productions.members(self._rules, entries, count, self._separator(value))
        members = [lark.Member(each, bool(least), most > 1) for each, (least, most) in entries]
        none = [] if any(each.required for each in members) else [""]
        return [*none, self._rules.unordered(members, self._separator(value))]


class GemmaArguments(JsonArguments):
    guarded = False
    _BARE_NAME = r"/[^\s:,{}\[\]<][^:,{}\[\]<]*/"

    def _string(self, shape: Shape) -> str | None:
        return None  # Its quotes are tokens, so it cannot be one terminal.

    def _choices(self, goal: Goal, value: Value) -> list[str]:
        shapes = self._expansion.shapes(goal)
        choices = [*super()._choices(goal, value), *filter(None, map(self._quoted, shapes))]
        if any("null" in shape.kinds for shape in shapes):
            choices.append(self._text("None"))  # As the template writes it.
        return choices

    def _quoted(self, shape: Shape) -> str | None:
        if not (inside := raw_terminal(shape, _without(gemma4.QUOTE))):
            return None
        quote = self._spell(gemma4.QUOTE)
        if quote == self._text(gemma4.QUOTE):  # This tokenizer has no such token.
            text = lark.literal(gemma4.QUOTE)
            return self._rules.terminal(f"{text} ({inside}) {text}")
        return f"{quote} {self._rules.terminal(inside)} {quote}"

    def _named(self, name: str, goal: Goal, value: Value) -> str:
        if lark.matches(self._BARE_NAME, name):
            return self._member(lark.literal(name), goal, value)
        if not (key := self._quoted(Shape(scalars=frozenset({name})))):
            raise GrammarError(f"the name {quoted(name)} cannot be written in this model's calls")
        colon = self._rules.terminal(productions.COLON)
        return f"{key} {colon} {self._rule(goal, value.pointer)}"

    def _unnamed(self, names: Shape, goal: Goal, value: Value) -> str | None:
        expression = raw_terminal(names, self._BARE_NAME)
        return expression and self._member(expression, goal, value)


class XmlArguments(JsonArguments):
    """A string has no quotes, so the schema decides whether `12` or `null` is one."""

    guarded = False
    _END = lark.literal(qwen_xml.AFTER_VALUE + "\n")
    _WITHIN = _without(qwen_xml.AFTER_VALUE)

    def _choices(self, goal: Goal, value: Value) -> list[str]:
        if goal is not self.root:
            return super()._choices(goal, value)
        shapes, goals = self._expansion.shapes(goal), defaultdict[str | None, list[Goal]](list)
        for shape in shapes:
            for name in dict.fromkeys(name for each in shapes for name in each.declared()):
                goals[name].append(shape.member(name))
            goals[None] += (each for _, each in productions.undeclared(shape, self._expansion))
        for argument, each in goals.items():
            possible = chain.from_iterable(map(self._expansion.shapes, each))
            self.kinds[argument] = frozenset(kind for shape in possible for kind in shape.kinds)
        return [each or '""' for shape in shapes for each in self._members(shape, value)]

    def _is_root(self, value: Value) -> bool:
        return value is self._values[self.root]

    def _separator(self, value: Value) -> str:
        return "" if self._is_root(value) else super()._separator(value)

    def _named(self, name: str, goal: Goal, value: Value) -> str:
        if not self._is_root(value):
            return super()._named(name, goal, value)
        if qwen_xml.AFTER_NAME in name:
            raise GrammarError(f"the name {quoted(name)} cannot be written in this model's calls")
        return self._parameter(lark.literal(name), goal, self.kinds[name], value)

    def _unnamed(self, names: Shape, goal: Goal, value: Value) -> str | None:
        if not self._is_root(value):
            return super()._unnamed(names, goal, value)
        # A name that another choice of the schema declares would be read by that one's kinds.
        names &= Shape(banned=frozenset(name for name in self.kinds if name is not None))
        expression = raw_terminal(names, r"/[^>\n]+/")
        return expression and self._parameter(expression, goal, self.kinds[None], value)

    def _parameter(self, name: str, goal: Goal, kinds: frozenset[str], value: Value) -> str:
        before, after = map(lark.literal, (qwen_xml.BEFORE_NAME, qwen_xml.AFTER_NAME))
        key = self._rules.terminal(f"{before} ({name}) {after}")
        if (shapes := self._expansion.shapes(goal)) == [ANYTHING]:
            return f"{key} {self._ended(self._WITHIN)}"
        own = {kind for shape in shapes for kind in shape.kinds}
        words = qwen_xml.words(kinds)
        # A scalar is one terminal with its end, as a string is, or the string's would outrun it.
        scalars = [lark.literal(word) for word, kind in words.items() if kind in own]
        taken = [*map(lark.literal, words), *[f"/{qwen_xml.NUMBER}/"] * bool(kinds & NUMBERS)]
        starts = r"\[" * ("array" in kinds) + r"\{" * ("object" in kinds)
        rest, digits = _CONTAINERS, [*filter(None, map(numbers.terminal, shapes))]
        if any(each.startswith("%json") for each in digits):
            rest, starts = _NOT_STRING, starts + r"\-0-9tfn"
        else:
            scalars += digits
        conditions = [self._WITHIN, *(f"~{each}" for each in taken)]
        conditions += [f"/(?:[^{starts}](?s:.*))?/"] * bool(starts)
        scalars += filter(None, (raw_terminal(shape, *conditions) for shape in shapes))
        choices = [f"{self._rule((*goal, rest), value.pointer)} {self._rules.terminal(self._END)}"]
        return f"{key} {self._rules.rule([*choices, *map(self._ended, scalars)])}"

    def _ended(self, expression: str) -> str:
        return self._rules.terminal(f"({expression}) {self._END}")


SYNTAXES = {"json": JsonArguments, "xml": XmlArguments, "gemma": GemmaArguments}
