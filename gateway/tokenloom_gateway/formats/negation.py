"""The ways in which a value can break a shape. Some are left out, but none is given in error."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from tokenloom_gateway.formats.shapes import (
    KINDS,
    NUMBERS,
    Bound,
    Goal,
    Members,
    Not,
    Shape,
    Span,
    without,
)


def breaches(shape: Shape, context: Shape) -> Iterator[Shape]:
    """`context` is what the value is known to be, and suggests names that could be at fault."""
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
    yield from map(without, shape.required)
    for name in dict.fromkeys(context.declared() + shape.declared()):
        if (goal := shape.member(name)) and not set(goal) <= set(context.member(name)):
            yield Shape(members=(Members({name: (Not(goal),)}, {}, ()),), required=(name,))
