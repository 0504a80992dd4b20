"""Splits one window's tokens at their timestamps, and says where the next window starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom_gateway.audio.samples import RATE

WINDOW = 30 * RATE
_TIMESTAMP_STEP = RATE // 50
_LEAST_PROGRESS = RATE  # Or a model that is lost could take 1,500 windows over 30 s.
_LEAST_REMAINDER = RATE // 5  # No word is shorter.


@dataclass(frozen=True)
class Span:
    start: int  # In samples from the window's beginning.
    end: int
    tokens: list[int]


def split(
    tokens: Sequence[int], first_timestamp: int, length: int
) -> tuple[list[Span], Span | None]:
    """The whole segments, which a timestamp closes, and the one that was begun after them."""
    whole, start, begun = [], 0, []
    for token in tokens:
        begun.append(token)
        if token >= first_timestamp:
            time = min(max((token - first_timestamp) * _TIMESTAMP_STEP, start), length)
            if min(begun) < first_timestamp:
                whole.append(Span(start, time, begun))
                begun = []
            start = time
    return whole, Span(start, length, begun) if begun else None


def settle(
    tokens: Sequence[int], first_timestamp: int, length: int, last: bool
) -> tuple[list[Span], int]:
    """The segments to keep, and how many samples they account for. The rest is heard again.

    A model may stop early at the edge of a window, so its word that nothing follows the last
    segment is taken only where the speech is known to end.
    """
    whole, begun = split(tokens, first_timestamp, length)
    end = whole[-1].end if whole else 0
    if (begun or not last) and _LEAST_PROGRESS <= end <= length - _LEAST_REMAINDER:
        return whole, end
    return whole + ([begun] if begun and min(begun.tokens) < first_timestamp else []), length
