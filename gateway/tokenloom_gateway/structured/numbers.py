"""Terminals for a shape's numbers. Each has a bounded run of digits, so that an answer ends."""

import json
import math
import re
from fractions import Fraction

from tokenloom_gateway.structured import lark, patterns
from tokenloom_gateway.structured.shapes import NUMBERS, Bound, Shape

LARGEST_BOUND = 2**53  # Past it, a parser that reads doubles cannot tell whole numbers apart.
_WHOLE_DIGITS = 19  # Enough for 64 bits.
PLACES = 17  # Enough for a double.
_EXACT_DIGITS = 15  # That many survive a trip through a double.
_MOST_REMAINDERS = 4096  # Past that, llguidance gives up part of the way through a number.
_LISTED_MULTIPLES = 4000  # If there are more, those nearest to zero are listed.
_INTEGER = f"-?(?:0|[1-9][0-9]{{0,{_WHOLE_DIGITS - 1}}})"
_EXPONENT = "[eE][+-]?(?:[01]?[0-9]{1,2}|2[0-8][0-9])"  # No number overflows a double.
_NUMBER = rf"{_INTEGER}(?:\.[0-9]{{1,{PLACES}}})?(?:{_EXPONENT})?"


def terminal(shape: Shape) -> str | None:
    """None if it allows no number."""
    if not (kinds := shape.kinds & NUMBERS):
        return None
    if shape.scalars is not None:
        listed = sorted(each for each in shape.scalars if isinstance(each, Fraction))
        return " | ".join(lark.literal(_spelled(each)) for each in listed) or None
    step = shape.step
    if "fraction" not in kinds:
        step = Fraction(step.numerator if step else 1)
    if step and not _is_unit(step):
        return _multiples(shape, step) if "integer" in kinds else None
    if not (regex := _regex(shape, step)):
        return None
    parts = [f"/{regex}/"]
    parts += [
        patterns.terminal(each, patterns.Strictness.CERTAIN) for each in shape.number_patterns
    ]
    if "integer" not in kinds:  # Short enough that no double rounds it to a whole number.
        parts.append(r"/-?[0-9]{1,8}\.[0-9]{0,6}[1-9]0*/")
    joined = " & ".join(parts)
    return None if len(parts) > 1 and lark.is_empty(joined) else joined


def _is_unit(step: Fraction) -> bool:
    """Whether its multiples are just the decimals with some number of places."""
    return step == Fraction(1, 10 ** _places(step))


def _places(number: Fraction) -> int:
    places = 0
    while 10**places % number.denominator:
        places += 1
    return places


def _spelled(number: Fraction) -> str:
    whole, part = divmod(int(abs(number) * 10 ** (places := _places(number))), 10**places)
    return "-" * (number < 0) + str(whole) + (f".{part:0{places}}" if places else "")


def _inclusive(bound: Bound, outward: int, step: Fraction | None) -> Fraction:
    """The outermost number allowed, also for a parser that reads doubles."""
    if step and step.denominator > 1:
        limit = Fraction(10) ** max(_EXACT_DIGITS - _places(step), 0)
    else:
        limit = Fraction(10**_WHOLE_DIGITS - 1 if abs(bound.value) == math.inf else LARGEST_BOUND)
    if bound.value * outward > LARGEST_BOUND:
        return limit * outward
    value = Fraction(bound.value)
    if not bound.inward:
        return value
    nearest = Fraction(repr(math.nextafter(value, -outward * math.inf)))
    return nearest if nearest != value else value - outward


def _range(shape: Shape, step: Fraction | None) -> tuple[Fraction, Fraction]:
    return _inclusive(shape.low, -1, step), _inclusive(shape.high, 1, step)


def _multiples(shape: Shape, step: Fraction) -> str | None:
    low, high = _range(shape, step)
    low, high = max(low, Fraction(-LARGEST_BOUND)), min(high, Fraction(LARGEST_BOUND))
    first, last = math.ceil(low / step), math.floor(high / step)
    if last - first > _LISTED_MULTIPLES and (zeros := re.fullmatch("1(0+)", str(step))):
        whole = _signed(int(first * step), int(last * step), 0)
        return f"/{whole}/ & /0|.*{zeros[1]}/"
    if last - first > 1 and _fits_llguidance(step):
        fields = {"minimum": first * step, "maximum": last * step, "multipleOf": step}
        schema = {keyword: json.loads(_spelled(value)) for keyword, value in fields.items()}
        schema["type"] = "integer" if step.denominator == 1 else "number"
        schema["x-guidance"] = {"whitespace_flexible": False}
        return f"%json {json.dumps(schema)}"
    first = max(first, min(last - _LISTED_MULTIPLES, -_LISTED_MULTIPLES // 2))
    counts = range(first, min(last, first + _LISTED_MULTIPLES) + 1)
    listed = "|".join(re.escape(_spelled(count * step)) for count in counts)
    return f"/{listed}/" if listed else None


def _fits_llguidance(step: Fraction) -> bool:
    """Whether llguidance's %json can check multipleOf, once it scales the step to an integer."""
    scaled = float(min(step, Fraction(LARGEST_BOUND)))
    while scaled % 1:
        scaled *= 10
    return 0 < scaled <= _MOST_REMAINDERS and _places(step) < 9


def _regex(shape: Shape, step: Fraction | None) -> str:
    if (shape.low.value, shape.high.value) == (-math.inf, math.inf) and step in (None, 1):
        return _INTEGER if step else _NUMBER
    low, high = _range(shape, step)
    places = _places(step) if step else PLACES
    if not step and low == high:
        places = _places(low)
    while not step and 0 < (high - low) * 10**places < 10**6 and places < 330:
        places += 1  # For a range that is narrow or near zero.
    return _signed(math.ceil(low * 10**places), math.floor(high * 10**places), places)


def _signed(first: int, last: int, places: int) -> str:
    """A regex for the decimals from `first` to `last`, which count units of the last place."""
    ways = _unsigned(max(first, 0), last, places)
    return "|".join(ways + [f"-{each}" for each in _unsigned(max(-last, 1), -first, places)])


def _unsigned(first: int, last: int, places: int) -> list[str]:
    if first > last:
        return []
    unit = 10**places
    (low, low_part), (high, high_part) = divmod(first, unit), divmod(last, unit)
    if low == high:
        return [f"{low}{_fraction(low_part, high_part, places)}"]
    ways = []
    if low_part:
        ways.append(f"{low}{_fraction(low_part, unit - 1, places)}")
        low += 1
    if high_part < unit - 1:
        ways.append(f"{high}{_fraction(0, high_part, places)}")
        high -= 1
    wholes = []
    while low <= high:
        top = min(high, 10 ** len(str(low)) - 1)
        wholes.append(_digits(str(low), str(top), may_end=False))
        low = top + 1
    return ways + [f"(?:{'|'.join(wholes)}){_fraction(0, unit - 1, places)}"] * bool(wholes)


def _fraction(first: int, last: int, places: int) -> str:
    if not places:
        return ""
    digits = _digits(f"{first:0{places}}", f"{last:0{places}}", may_end=True)
    return rf"(?:\.{digits})" + "?" * (first == 0)


def _digits(low: str, high: str, may_end: bool) -> str:
    """One digit or more, between two bounds of one length. `may_end` lets zeros go unwritten."""
    if not low.strip("0") and not high.strip("9"):
        return f"[0-9]{{{1 if may_end else len(low)},{len(low)}}}"
    if may_end and not high.strip("0"):
        return f"0{{1,{len(high)}}}"

    def then(start: str, low: str, high: str) -> str:
        if not low:
            return start
        return f"{start}(?:{_digits(low, high, may_end)})" + "?" * (may_end and not low.strip("0"))

    if shared := next((at for at, digit in enumerate(low) if digit != high[at]), len(low)):
        shared = max(1, min(shared, len(low.rstrip("0")))) if may_end else shared
        return then(low[:shared], low[shared:], high[shared:])
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    least, most = int(low[0]) + (low[1:] != zeros), int(high[0]) - (high[1:] != nines)
    ways = [then(f"[{least}-{most}]", zeros, nines)] if least <= most else []
    ways += [then(low[0], low[1:], nines)] if low[1:] != zeros else []
    ways += [then(high[0], zeros, high[1:])] if high[1:] != nines else []
    return f"(?:{'|'.join(ways)})"
