"""A schema as logic that can be intersected and negated.

A *shape* is one set of constraints on a value. A *formula* is a shape or a combinator, and a *goal*
is a conjunction of formulas.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from tokenloom_gateway.structured import patterns

NUMBERS = frozenset({"integer", "fraction"})
KINDS = NUMBERS | {"null", "true", "false", "string", "array", "object"}
Scalar = str | Fraction


@dataclass(eq=False)
class Node:
    """A schema at its place in the document. A value must satisfy all its parts."""

    pointer: str
    parts: "list[Formula]" = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class AnyOf:
    goals: "list[Goal]"
    exactly_one: bool = False


@dataclass(frozen=True)
class Not:
    goal: "Goal"


@dataclass(frozen=True, eq=False)
class Narrowing:
    """Enforced on answers but never negated, since it may be stricter than the schema."""

    goal: "Goal"
    optional: bool = False  # It is left out if no value would remain.


class Span(NamedTuple):
    least: int = 0
    most: float = math.inf

    def __and__(self, other: "Span") -> "Span":
        return Span(max(self.least, other.least), min(self.most, other.most))

    def holds(self, count: int) -> bool:
        return self.least <= count <= self.most

    def outside(self) -> "Iterator[Span]":
        if self.least:
            yield Span(0, self.least - 1)
        if self.most < math.inf:
            yield Span(int(self.most) + 1)


class Bound(NamedTuple):
    """Of two lower bounds the tighter is the greater, and of two upper ones the lesser."""

    value: Fraction | float
    inward: int = 0  # 1 for an exclusive lower bound, and -1 for an exclusive upper one.


_BELOW_ALL, _ABOVE_ALL, _ANY_COUNT = Bound(-math.inf), Bound(math.inf), Span()


@dataclass(frozen=True, eq=False)
class Members:
    """One schema's properties, patternProperties and additionalProperties."""

    named: "Mapping[str, Goal]"
    patterned: "Mapping[str, Goal]"
    others: "Goal"

    def goal(self, name: str) -> "Goal":
        matched = [goal for each, goal in self.patterned.items() if patterns.matches(each, name)]
        if name not in self.named and not matched:
            return self.others
        return sum(matched, self.named.get(name, ()))


@dataclass(frozen=True, eq=False)
class Shape:
    """Values of some kinds. As with keywords, each field constrains only its own kind."""

    kinds: frozenset[str] = KINDS
    scalars: frozenset[Scalar] | None = None  # The only strings and numbers allowed.
    low: Bound = _BELOW_ALL
    high: Bound = _ABOVE_ALL
    step: Fraction | None = None
    number_patterns: tuple[str, ...] = ()
    length: Span = _ANY_COUNT
    patterns: tuple[tuple[str, bool], ...] = ()  # Each with whether it must match, or must not.
    banned: frozenset[str] = frozenset()
    prefix: "tuple[Goal, ...]" = ()
    items: "Goal" = ()
    item_count: Span = _ANY_COUNT
    unique: bool = False
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    names: "Goal" = ()
    member_count: Span = _ANY_COUNT
    deferred: tuple[Not | Narrowing, ...] = ()  # Applied after every intersection.

    def item(self, index: int) -> "Goal":
        return self.prefix[index] if index < len(self.prefix) else self.items

    def member(self, name: str) -> "Goal":
        return conjoin(*(each.goal(name) for each in self.members))

    def declared(self) -> list[str]:
        named = (name for each in self.members for name in each.named)
        return list(dict.fromkeys((*named, *self.required)))

    def holds(self, scalar: Scalar) -> bool:
        if self.scalars is not None and scalar not in self.scalars:
            return False
        if kind_of(scalar) not in self.kinds:
            return False
        if isinstance(scalar, Fraction):
            within = self.low <= Bound(scalar) <= self.high
            return within and not (self.step and scalar % self.step)
        return (
            self.length.holds(len(scalar))
            and scalar not in self.banned
            and all(patterns.matches(each, scalar) == wanted for each, wanted in self.patterns)
        )

    def __and__(self, other: "Shape") -> "Shape":
        """The intersection. It has no kinds if it is empty whatever its items and members are."""
        if not (kinds := self.kinds & other.kinds):
            return NOTHING
        listed = [each.scalars for each in (self, other) if each.scalars is not None]
        places = range(max(len(self.prefix), len(other.prefix)))
        return Shape(
            kinds=kinds,
            scalars=frozenset.intersection(*listed) if listed else None,
            low=max(self.low, other.low),
            high=min(self.high, other.high),
            step=_common_multiple(self.step, other.step),
            number_patterns=self.number_patterns + other.number_patterns,
            length=self.length & other.length,
            patterns=tuple(dict.fromkeys(self.patterns + other.patterns)),
            banned=self.banned | other.banned,
            prefix=tuple(conjoin(self.item(index), other.item(index)) for index in places),
            items=conjoin(self.items, other.items),
            item_count=self.item_count & other.item_count,
            unique=self.unique or other.unique,
            members=tuple(dict.fromkeys(self.members + other.members)),
            required=tuple(dict.fromkeys(self.required + other.required)),
            names=conjoin(self.names, other.names),
            member_count=self.member_count & other.member_count,
            deferred=tuple(dict.fromkeys(self.deferred + other.deferred)),
        )._pruned()

    def _pruned(self) -> "Shape":
        kinds, scalars = set(self.kinds), self.scalars
        if self.low > self.high:
            kinds -= NUMBERS
        member_count = self.member_count & Span(len(self.required))
        counts = {"string": self.length, "array": self.item_count, "object": member_count}
        kinds -= {kind for kind, span in counts.items() if span.least > span.most}
        if scalars is not None:
            scalars = frozenset(filter(self.holds, scalars))
            kinds -= {"string", *NUMBERS} - set(map(kind_of, scalars))
        if kinds == self.kinds and scalars == self.scalars:
            return self
        return replace(self, kinds=frozenset(kinds), scalars=scalars)


Formula = Node | Shape | AnyOf | Not | Narrowing
Goal = tuple[Formula, ...]  # All must hold.
ANYTHING, NOTHING = Shape(), Shape(frozenset())


def conjoin(*goals: Goal) -> Goal:
    return tuple(dict.fromkeys(formula for goal in goals for formula in goal))


def kind_of(scalar: Scalar) -> str:
    if isinstance(scalar, str):
        return "string"
    return "integer" if scalar.denominator == 1 else "fraction"


def lacking_property(name: str) -> Shape:
    return Shape(members=(Members({name: (NOTHING,)}, {}, ()),))


def _common_multiple(one: Fraction | None, other: Fraction | None) -> Fraction | None:
    if not (one and other):
        return one or other
    numerator = math.lcm(one.numerator, other.numerator)
    return Fraction(numerator, math.gcd(one.denominator, other.denominator))
