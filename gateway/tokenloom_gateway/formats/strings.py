"""Terminals for a shape's strings, quotes included."""

import json
import math

from tokenloom_gateway.formats import lark, patterns
from tokenloom_gateway.formats.patterns import CHARACTER, Reading
from tokenloom_gateway.formats.shapes import Shape, Span


def literal(text: str) -> str:
    return lark.literal(json.dumps(text, ensure_ascii=False))


def terminal(shape: Shape) -> str | None:
    """None if it allows no string."""
    if "string" not in shape.kinds:
        return None
    if shape.scalars is not None:
        listed = sorted(each for each in shape.scalars if isinstance(each, str))
        return " | ".join(map(literal, listed)) or None
    parts = [patterns.terminal(each, Reading.SURE) for each, wanted in shape.patterns if wanted]
    if shape.length != Span() or not parts:
        least, most = shape.length
        parts.append(f"/{CHARACTER}{{{least},{most if most < math.inf else ''}}}/")
    parts += [
        f"~{patterns.terminal(each, Reading.POSSIBLE)}"
        for each, wanted in shape.patterns
        if not wanted
    ]
    expression = f'"\\"" ({" & ".join(parts)}) "\\""'
    if shape.banned:
        expression += f" & ~({' | '.join(map(literal, sorted(shape.banned)))})"
    may_be_empty = "&" in expression and (shape.patterns or shape.length.most < math.inf)
    return None if may_be_empty and lark.is_empty(expression) else expression


def is_endless(shape: Shape) -> bool:
    """Whether any start of such a string can go on in countless ways."""
    free = shape.scalars is None and not shape.patterns and shape.length.most == math.inf
    return free and shape.kinds == {"string"}
