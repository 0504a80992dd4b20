"""Expands allOf, anyOf, oneOf, not and conditions into a union of shapes: disjunctive form."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.structured.lark import TOO_COMPLEX
from tokenloom_gateway.structured.shapes import (
    ANYTHING,
    KINDS,
    NUMBERS,
    AnyOf,
    Bound,
    Formula,
    Goal,
    Members,
    Narrowing,
    Node,
    Not,
    Scalar,
    Shape,
    Span,
    lacking_property,
)

_MOST_STEPS = 100_000
_PARTS_A_STEP = 20


class Expansion:
    def __init__(self) -> None:
        self._expansions: dict[Goal, list[Shape]] = {}
        self._shapes: dict[Goal, list[Shape]] = {}
        self._impossible: dict[Goal, bool] = {}
        self._entered: set[Node] = set()
        self._steps = 0.0

    def shapes(self, goal: Goal) -> list[Shape]:
        """An under-approximation: every value that fits one of them is valid."""
        if goal not in self._shapes:
            expanded = self._expanded(goal)
            found = [each for shape in expanded for each in self._apply_deferred(shape)]
            self._shapes[goal] = found or [
                each for shape in expanded for each in self._apply_deferred(shape, lenient=True)
            ]
        return self._shapes[goal]

    def spend(self, steps: float) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise GrammarError(TOO_COMPLEX)

    def _expanded(self, goal: Goal) -> list[Shape]:
        """An over-approximation, since it leaves negations and narrowings deferred."""
        if goal not in self._expansions:
            found = [ANYTHING]
            for formula in goal:
                found = self._product(found, self._of_formula(formula))
            self._expansions[goal] = found
        return self._expansions[goal]

    def _of_formula(self, formula: Formula) -> list[Shape]:
        match formula:
            case Shape():
                return [formula]
            case Not() | Narrowing():
                return [Shape(deferred=(formula,))]
            case AnyOf(exactly_one=True):
                return self._exactly_one(formula.goals)
            case AnyOf():
                expansions = map(self._expanded, formula.goals)
                return list(dict.fromkeys(shape for each in expansions for shape in each))
        if formula in self._entered:
            raise GrammarError("a $ref leads back to itself without entering an object or an array")
        self._entered.add(formula)
        found = self._expanded(tuple(formula.parts))
        self._entered.remove(formula)
        return found

    def _product(self, left: list[Shape], right: list[Shape]) -> list[Shape]:
        if left == [ANYTHING]:
            self.spend(len(right) / _PARTS_A_STEP)
            return [shape for shape in right if shape.kinds]
        self.spend(
            len(left) * len(right) + _copy_cost(left) * len(right) + _copy_cost(right) * len(left)
        )
        return [shape for one in left for other in right if (shape := one & other).kinds]

    def _exactly_one(self, goals: list[Goal]) -> list[Shape]:
        """Each branch excludes the others, except those that a discriminator already rules out."""
        tags = [_tags(self._expanded(goal)) for goal in goals]
        counts = Counter(name for each in tags for name in each)
        tag = max(counts, key=counts.__getitem__, default=None)
        untagged = {index for index, each in enumerate(tags) if tag not in each}
        by_value = defaultdict(set)
        for index, each in enumerate(tags):
            for value in each.get(tag, ()):
                by_value[value].add(index)
        found = []
        for index, goal in enumerate(goals):
            rivals = set(range(len(goals))) if index in untagged else untagged.copy()
            rivals.update(*(by_value[value] for value in tags[index].get(tag, ())))
            self.spend(len(rivals))
            deferred = tuple(Not(goals[rival]) for rival in sorted(rivals - {index}))
            found += self._product(self._expanded(goal), [Shape(deferred=deferred)])
        return found

    def _apply_deferred(self, shape: Shape, lenient: bool = False) -> list[Shape]:
        found = [replace(shape, deferred=())] if shape.deferred else [shape]
        for each in shape.deferred:
            if isinstance(each, Narrowing):
                narrowed = self._narrowed(found, each.goal, lenient)
                found = narrowed or (found if lenient and each.optional else [])
                continue
            for other in self._expanded(each.goal):
                found = [rest for one in found for rest in self._minus(one, other)]
        return found

    def _narrowed(self, shapes: list[Shape], goal: Goal, lenient: bool = False) -> list[Shape]:
        merged = filter(self._may_hold, self._product(shapes, self._expanded(goal)))
        return [each for shape in merged for each in self._apply_deferred(shape, lenient)]

    def _minus(self, shape: Shape, other: Shape) -> list[Shape]:
        if not any(map(self._may_hold, self._product([shape], [other]))):
            return [shape]
        ways = self._product([shape], list(negation(other, shape)))
        found = list(filter(self._may_hold, ways))
        for each in other.deferred:
            if isinstance(each, Not):
                found += self._narrowed([shape], each.goal)
        return found

    def _may_hold(self, shape: Shape) -> bool:
        """False only if no value fits it."""
        if shape.kinds - {"object", "array"}:
            return True
        needed = {
            "object": map(shape.member, shape.required),
            "array": map(shape.item, range(min(shape.item_count.least, len(shape.prefix) + 1))),
        }
        self.spend(len(shape.required) * len(shape.members) / _PARTS_A_STEP)
        return any(not any(map(self._is_impossible, needed[kind])) for kind in sorted(shape.kinds))

    def _is_impossible(self, goal: Goal) -> bool:
        if goal not in self._impossible:
            self._impossible[goal] = False  # Ends the recursion of a goal that contains itself.
            self._impossible[goal] = not any(map(self._may_hold, self._expanded(goal)))
        return self._impossible[goal]


def _copy_cost(shapes: list[Shape]) -> float:
    """What copying them costs, in steps."""
    lists = (
        part
        for each in shapes
        for part in (each.scalars or (), each.banned, each.prefix, each.members, each.required)
    )
    return (sum(map(len, lists)) + sum(len(each.deferred) for each in shapes)) / _PARTS_A_STEP


def _tags(shapes: list[Shape]) -> dict[str | None, frozenset[Scalar]]:
    """The few values that a required property can have, by name, or the value itself, by None."""
    if len(shapes) != 1:
        return {}
    if (own := _only_scalars(shape := shapes[0])) is not None:
        return {None: own}
    required = set(shape.required) if shape.kinds == {"object"} else set()
    return {
        name: values
        for members in shape.members
        for name, goal in members.named.items()
        if name in required
        for node in goal
        if isinstance(node, Node)
        for part in node.parts
        if isinstance(part, Shape) and (values := _only_scalars(part)) is not None
    }


def _only_scalars(shape: Shape) -> frozenset[Scalar] | None:
    return shape.scalars if shape.kinds <= {"string", *NUMBERS} else None


def negation(shape: Shape, context: Shape) -> Iterator[Shape]:
    """Shapes that violate `shape`. `context`, which the value fits, suggests property names."""
    yield Shape(KINDS - shape.kinds)
    for kinds, ways in (
        (NUMBERS, _of_numbers(shape)),
        ({"string"}, _of_strings(shape)),
        ({"array"}, _of_arrays(shape, context)),
        ({"object"}, _of_objects(shape, context)),
    ):
        if shared := shape.kinds & context.kinds & kinds:
            yield from (replace(way, kinds=shared) for way in ways)


def _of_numbers(shape: Shape) -> Iterator[Shape]:
    if shape.scalars is not None:
        points: list[Fraction | float] = [-math.inf, math.inf]
        points += [each for each in shape.scalars if isinstance(each, Fraction)]
        for low, high in pairwise(sorted(points)):
            yield Shape(low=Bound(low, 1), high=Bound(high, -1))
        return
    if shape.low.value > -math.inf:
        yield Shape(high=Bound(shape.low.value, shape.low.inward - 1))
    if shape.high.value < math.inf:
        yield Shape(low=Bound(shape.high.value, shape.high.inward + 1))


def _of_strings(shape: Shape) -> Iterator[Shape]:
    if shape.scalars is not None:
        yield Shape(banned=frozenset(each for each in shape.scalars if isinstance(each, str)))
        return
    yield from (Shape(length=span) for span in shape.length.outside())
    yield from (Shape(patterns=((pattern, not wanted),)) for pattern, wanted in shape.patterns)


def _of_arrays(shape: Shape, context: Shape) -> Iterator[Shape]:
    yield from (Shape(item_count=span) for span in shape.item_count.outside())
    for index in range(max(len(shape.prefix), len(context.prefix)) + 1):
        if goal := shape.item(index):
            prefix: list[Goal] = [()] * index
            yield Shape(prefix=(*prefix, (Not(goal),)), item_count=Span(index + 1))


def _of_objects(shape: Shape, context: Shape) -> Iterator[Shape]:
    yield from (Shape(member_count=span) for span in shape.member_count.outside())
    yield from map(lacking_property, shape.required)
    for name in dict.fromkeys(context.declared() + shape.declared()):
        if (goal := shape.member(name)) and not set(goal) <= set(context.member(name)):
            yield Shape(members=(Members({name: (Not(goal),)}, {}, ()),), required=(name,))
