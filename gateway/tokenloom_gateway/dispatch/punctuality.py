"""Refuses a row that could not finish by its deadline.

Under overload such rows would each start just before they are given up, and nothing would finish.
"""

import math
import time
from collections import deque
from contextvars import ContextVar

from tokenloom.runtime.errors import overloaded

_LEAST_AHEAD = 32  # With fewer rows ahead, an estimate is mostly noise.
_LEAST_SECONDS = 1.0
_MARGIN = 1.25
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


def allow(seconds: float | None) -> None:
    """Says how long the caller will wait for what this task, and any that it starts, submits."""
    if seconds is not None:
        _deadline.set(min(_deadline.get(), time.monotonic() + seconds))


class Pace:
    """How fast a line has moved since it was last empty."""

    def __init__(self) -> None:
        self._claims: deque[float] = deque(maxlen=1024)

    def left_line(self, claimed: bool, others_wait: bool) -> None:
        if not others_wait:
            self._claims.clear()
        elif claimed:
            self._claims.append(time.monotonic())

    def check(self, ahead: int, running: int) -> None:
        """A row waits for those ahead, then runs for as long as the running take to turn over."""
        now = time.monotonic()
        if ahead < _LEAST_AHEAD or not self._claims:
            return
        span, left = now - self._claims[0], _deadline.get() - now
        if span < _LEAST_SECONDS and len(self._claims) != self._claims.maxlen:
            return
        if (needed := (ahead + running) * span / len(self._claims)) * _MARGIN > left:
            raise overloaded(
                f"with {ahead} rows ahead this request would take about {needed:.1f} s, and its "
                f"deadline is in {max(left, 0):.1f} s; try again later"
            )
