"""Writes the grammar of the JSON texts that satisfy a schema."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from tokenloom.runtime import repeats
from tokenloom.runtime.errors import quoted
from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.structured import lark, numbers, patterns
from tokenloom_gateway.structured.expansion import Expansion
from tokenloom_gateway.structured.lark import Rules
from tokenloom_gateway.structured.patterns import Strictness
from tokenloom_gateway.structured.shapes import NOTHING, Goal, Node, Shape, Span, conjoin

_STRING = Shape(frozenset({"string"}))
WORDS = {"null", "true", "false"}
# One space at most. Given free whitespace, a small model may spend all its tokens on it.
COMMA, COLON = "/, ?/", "/: ?/"


@dataclass
class Value:
    """The values that satisfy one goal, and the goals within them."""

    rule: str
    pointer: str
    unique: bool = False
    finite: bool = False
    closed: bool = False  # An object may have only the properties that are declared.
    named: dict[str, list[Goal]] = field(default_factory=lambda: defaultdict(list))
    others: list[Goal] = field(default_factory=list)
    needed: list[Goal] = field(default_factory=list)

    def within(self) -> list[Goal]:
        return [goal for goals in (*self.named.values(), self.others) for goal in goals]


class Entry(NamedTuple):
    symbols: str
    times: Span  # Only the last entry of a list may come more than once.


def grammar(root: Node) -> str:
    """Raises GrammarError."""
    rules = Rules()
    start = (builder := JsonBuilder(rules)).build((root,))
    builder.check((root,), productive := rules.productive())
    header = repeats.header(builder.places((root,))) if builder.may_repeat else ""
    return header + rules.text(start, productive)


class JsonBuilder:
    """Adds one schema's rules. A subclass may spell values in another way."""

    def __init__(self, rules: Rules):
        self._rules = rules
        self._expansion = Expansion()
        self._values: dict[Goal, Value] = {}
        self._queue: list[Goal] = []
        self.may_repeat = False

    def build(self, root: Goal) -> str:
        """Returns the rule for its values. Raises GrammarError."""
        start = self._rule(root, "#")
        for goal in self._queue:
            value = self._values[goal]
            try:
                self._rules.define(value.rule, self._choices(goal, value))
            except GrammarError as error:
                raise GrammarError(f"at {quoted(value.pointer)}, {error}") from None
        return start

    def check(self, root: Goal, productive: set[str]) -> None:
        """Raises GrammarError if no value satisfies what was built."""
        if self._values[root].rule not in productive:
            where = quoted(self._unsatisfiable_at(root, productive))
            raise GrammarError(f"no value can be written that satisfies the schema at {where}")

    def _rule(self, goal: Goal, pointer: str) -> str:
        if goal not in self._values:
            self._expansion.spend(1)
            pointer = next((each.pointer for each in goal if isinstance(each, Node)), pointer)
            self._values[goal] = Value(self._rules.reserve(), pointer)
            self._queue.append(goal)
        return self._values[goal].rule

    def _text(self, text: str) -> str:
        return self._rules.terminal(lark.literal(text))

    def _string(self, shape: Shape) -> str | None:
        return string_terminal(shape)

    def _choices(self, goal: Goal, value: Value) -> list[str]:
        choices, scalars = [], []
        for shape in self._expansion.shapes(goal):
            self._expansion.spend(len(shape.scalars or ()) / 20)
            scalars += [lark.literal(word) for word in sorted(shape.kinds & WORDS)]
            scalars += filter(None, (self._string(shape), numbers.terminal(shape)))
            if "array" in shape.kinds:
                choices += [self._between("[", each, "]") for each in self._items(shape, value)]
            if "object" in shape.kinds:
                choices += [self._between("{", each, "}") for each in self._members(shape, value)]
        embedded = [each for each in scalars if each.startswith("%json")]
        plain = " | ".join(dict.fromkeys(each for each in scalars if not each.startswith("%json")))
        return choices + [self._rules.terminal(each) for each in (*embedded, plain) if each]

    def _between(self, opening: str, symbols: str, closing: str) -> str:
        return f"{self._text(opening)} {symbols} {self._text(closing)}"

    def _items(self, shape: Shape, value: Value) -> list[str]:
        least, most = shape.item_count
        prefix = shape.prefix[: int(min(len(shape.prefix), most))]
        self._expansion.spend(len(prefix) / 4)
        comma, rest = self._rules.terminal(COMMA), []
        if most > len(prefix):
            value.others.append(shape.items)
            count = Span(least - len(prefix), most - len(prefix))
            rest = [repeated(self._rule(shape.items, value.pointer), count, comma)]
        items = [self._rule(goal, value.pointer) for goal in prefix]
        while items and len(items) >= least:  # The array may end after this one.
            item = items.pop()
            rest = [self._rules.rule([item, *(f"{item} {comma} {each}" for each in rest)])]
        for index, goal in enumerate(prefix):
            value.named[str(index)].append(goal)
        value.needed += (*prefix, shape.items)[:least]
        if shape.unique and most > 1:
            for goal in (*prefix, shape.items):
                value.finite |= not all(map(is_free_string, self._expansion.shapes(goal)))
            value.unique = self.may_repeat = True
        return [""] * (least == 0) + [f" {comma} ".join([*items, each]) for each in rest]

    def _members(self, shape: Shape, value: Value) -> list[str]:
        key_shapes = self._expansion.shapes((_STRING, *shape.names))
        names, required = shape.declared(), set(shape.required)
        self._expansion.spend(len(names) * (4 + len(shape.members) + len(key_shapes)) / 20)
        entries, free = [], []
        for name in names:
            allowed = any(each.holds(name) for each in key_shapes)
            goal = shape.member(name) if allowed else (NOTHING,)
            value.named[name].append(goal)
            value.needed += [goal] * (name in required)
            entries.append(Entry(self._named(name, goal, value), Span(int(name in required), 1)))
        for matched, goal in () if value.closed else undeclared(shape, self._expansion):
            rest = Shape(patterns=tuple(matched.items()), banned=frozenset(names))
            for key_shape in key_shapes if self._expansion.shapes(goal) else ():
                if symbols := self._unnamed(key_shape & rest, goal, value):
                    free.append(symbols)
                    value.others.append(goal)
                    value.finite |= any(matched.values()) or not is_free_string(key_shape)
        if free:
            entries.append(Entry(self._rules.rule(free), Span()))
            self.may_repeat = True
        return self._listed(entries, shape.member_count, value)

    def _listed(self, entries: list[Entry], count: Span, value: Value) -> list[str]:
        return members(self._rules, entries, count, self._rules.terminal(COMMA))

    def _named(self, name: str, goal: Goal, value: Value) -> str:
        return self._member(string_literal(name), goal, value)

    def _unnamed(self, names: Shape, goal: Goal, value: Value) -> str | None:
        expression = string_terminal(names)
        return expression and self._member(expression, goal, value)

    def _member(self, name: str, goal: Goal, value: Value) -> str:
        key, colon = self._rules.terminal(name), self._rules.terminal(COLON)
        return f"{key} {colon} {self._rule(goal, value.pointer)}"

    def _unsatisfiable_at(self, goal: Goal, productive: set[str]) -> str:
        """The pointer of the innermost required value that nothing satisfies."""
        seen = {goal}
        while unmet := [
            each
            for each in self._values[goal].needed
            if each not in seen
            and each in self._values
            and self._values[each].rule not in productive
        ]:
            seen.add(goal := unmet[0])
        return self._values[goal].pointer

    def places(self, root: Goal) -> list[repeats.Place]:
        """For the repeat guard: paths to uniqueItems, and to objects with finitely many keys."""
        outer = defaultdict(list)
        for goal, value in self._values.items():
            for each in value.within():
                outer[each].append(goal)
        queue = [root, *(goal for goal, each in self._values.items() if each.unique or each.finite)]
        index: dict[Goal, int] = {}
        for goal in queue:
            if goal not in index:
                index[goal] = len(index)
                queue += outer[goal]

        def indices(goals: list[Goal]) -> list[int]:
            return sorted({index[goal] for goal in goals if goal in index})

        places = []
        for value in map(self._values.__getitem__, index):
            others = indices(value.others)
            named = {name: indices(goals) for name, goals in value.named.items()}
            named = {name: each for name, each in named.items() if each != others}
            places.append(repeats.Place(value.unique, value.finite, named, others))
        return places


def undeclared(shape: Shape, expansion: Expansion) -> Iterator[tuple[dict[str, bool], Goal]]:
    """Partitions undeclared property names by the patterns they match, each with its goal."""
    patterns = list(dict.fromkeys(each for part in shape.members for each in part.patterned))
    groups: list[dict[str, bool]] = [{}]
    for index, pattern in enumerate(patterns):
        expansion.spend(len(groups))
        earlier = "|".join(f"(?:{each})" for each in patterns[:index])
        overlaps = index and _can_match(pattern, earlier)
        parted = []
        for group in groups:
            matched = [each for each, wanted in group.items() if wanted]
            if matched and not (overlaps and _can_match(pattern, *matched)):
                parted.append(group)
            else:
                parted += [(group if overlaps else {}) | {pattern: True}, group | {pattern: False}]
        groups = parted
    for group in groups:
        goals = []
        for part in shape.members:
            matching = [goal for each, goal in part.patterned.items() if group.get(each)]
            goals += matching or [part.others]
        yield group, conjoin(*goals)


def _can_match(*patterns: str) -> bool:
    return string_terminal(Shape(patterns=tuple((each, True) for each in patterns))) is not None


def repeated(symbols: str, count: Span, comma: str) -> str:
    """At least once, with commas between."""
    if count.most == 1:
        return symbols
    most = count.most - 1 if count.most < math.inf else ""
    return f"({symbols} {comma}){{{max(count.least - 1, 0)},{most}}} {symbols}"


def members(rules: Rules, entries: list[Entry], count: Span, comma: str) -> list[str]:
    """The choices for entries that come in their order, `count` of them in all."""
    leasts = [0, *accumulate(entry.times.least for entry in entries)]
    mosts = [0, *accumulate(entry.times.most for entry in entries)]

    def possible(start: int, end: int) -> Span:
        return Span(max(leasts[end] - leasts[start], 1), mosts[end] - mosts[start])

    def some(start: int, end: int, wanted: Span) -> list[str]:
        wanted &= possible(start, end)
        return [halved(start, end, wanted)] if wanted.least <= wanted.most else []

    @cache
    def halved(start: int, end: int, wanted: Span) -> str:
        """In halves, since llguidance compiles a chain of rules by recursion."""
        if end - start == 1:
            return repeated(entries[start].symbols, wanted, comma)
        if leasts[end] - leasts[start] == end - start:
            return f" {comma} ".join(entry.symbols for entry in entries[start:end])
        middle = (start + end) // 2
        choices = some(start, middle, wanted) if leasts[end] == leasts[middle] else []
        choices += some(middle, end, wanted) if leasts[middle] == leasts[start] else []
        for left, right in _splits(wanted, possible(start, middle), possible(middle, end)):
            firsts, seconds = some(start, middle, left), some(middle, end, right)
            choices += [f"{first} {comma} {second}" for first in firsts for second in seconds]
        return rules.rule(choices)

    none = [""] if count.least == leasts[-1] == 0 else []
    return none + some(0, len(entries), count)


def _splits(wanted: Span, left: Span, right: Span) -> list[tuple[Span, Span]]:
    """How a count can be shared by two halves, neither of them empty."""
    most = wanted.most - right.most if wanted.most < math.inf else math.inf
    free = left & Span(wanted.least - right.least, most)  # Any number will do on the right.
    counts = range(left.least, int(min(left.most, wanted.most - right.least)) + 1)
    exact = [
        (Span(count, count), Span(wanted.least - count, wanted.most - count))
        for count in counts
        if not free.holds(count)
    ]
    return [*exact, (free, right)]


def string_literal(text: str) -> str:
    return lark.literal(json.dumps(text, ensure_ascii=False))


def string_terminal(shape: Shape) -> str | None:
    """None if it allows no string."""
    if "string" not in shape.kinds:
        return None
    if shape.scalars is not None:
        return " | ".join(map(string_literal, _listed_strings(shape))) or None
    expression = f'"\\"" ({_characters(shape, raw=False)}) "\\""'
    if shape.banned:
        expression += f" & ~({' | '.join(map(string_literal, sorted(shape.banned)))})"
    may_be_empty = "&" in expression and (shape.patterns or shape.length.most < math.inf)
    return None if may_be_empty and lark.is_empty(expression) else expression


def raw_terminal(shape: Shape, *conditions: str) -> str | None:
    """Likewise, for strings with no quotes or escapes that also match the conditions."""
    if "string" not in shape.kinds or (shape.scalars is not None and not _listed_strings(shape)):
        return None
    parts = [" | ".join(map(lark.literal, _listed_strings(shape))) or _characters(shape, raw=True)]
    if shape.banned:
        parts.append(f"~({' | '.join(map(lark.literal, sorted(shape.banned)))})")
    expression = " & ".join(f"({each})" for each in (*parts, *conditions))
    return None if lark.is_empty(f'"." ({expression}) "."') else expression


def _listed_strings(shape: Shape) -> list[str]:
    return sorted(each for each in shape.scalars or () if isinstance(each, str))


def _characters(shape: Shape, raw: bool) -> str:
    wanted = (each for each, must in shape.patterns if must)
    unwanted = (each for each, must in shape.patterns if not must)
    parts = [patterns.terminal(each, Strictness.CERTAIN, raw) for each in wanted]
    if shape.length != Span() or not parts:
        least, most = shape.length
        character = patterns.RAW_CHARACTER if raw else patterns.CHARACTER
        parts.append(f"/{character}{{{least},{most if most < math.inf else ''}}}/")
    parts += [f"~{patterns.terminal(each, Strictness.POSSIBLE, raw)}" for each in unwanted]
    return " & ".join(parts)


def is_free_string(shape: Shape) -> bool:
    """Whether it is a string of which every prefix has infinitely many completions."""
    free = shape.scalars is None and not shape.patterns and shape.length.most == math.inf
    return free and shape.kinds == {"string"}
