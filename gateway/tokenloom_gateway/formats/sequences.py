"""Rules for what stands between an object's braces or an array's brackets."""

import math
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from tokenloom_gateway.formats.lark import Rules
from tokenloom_gateway.formats.shapes import Span

# One space at most. Given free whitespace, a small model may spend all its tokens on it.
COMMA, COLON = "/, ?/", "/: ?/"


class Entry(NamedTuple):
    symbols: str
    times: Span  # Only the last entry of a list may come more than once.


def repeated(rules: Rules, symbols: str, count: Span) -> str:
    """At least once, with commas between."""
    if count.most == 1:
        return symbols
    most = count.most - 1 if count.most < math.inf else ""
    return f"({symbols} {rules.terminal(COMMA)}){{{max(count.least - 1, 0)},{most}}} {symbols}"


def members(rules: Rules, entries: list[Entry], count: Span) -> list[str]:
    """The choices for entries that come in their order, `count` of them in all."""
    comma = rules.terminal(COMMA)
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
            return repeated(rules, entries[start].symbols, wanted)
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
