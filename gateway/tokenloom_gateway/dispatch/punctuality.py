"""Refuses a row that could not finish by its deadline.

Under overload such rows would each start just before they are given up, and nothing would finish.
"""

import math
import time
from collections import deque
from contextvars import ContextVar

from tokenloom.runtime.errors import overloaded

_LEAST_ROWS = 32  # With fewer ahead, or finished, an estimate is mostly noise.
_MARGIN = 1.25
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


def allow(seconds: float | None) -> None:
    """Says how long the caller will wait for what this task, and any that it starts, submits."""
    if seconds is not None:
        _deadline.set(min(_deadline.get(), time.monotonic() + seconds))


class Pace:
    """How fast a line's rows have been finished since it was last empty.

    Claims would flatter it, since an idle worker takes many rows at once.
    """

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=1024)  # When it filled, and then each finish.

    def filled(self) -> None:
        if not self._times:
            self._times.append(time.monotonic())

    def emptied(self) -> None:
        self._times.clear()

    def finished(self) -> None:
        if self._times:
            self._times.append(time.monotonic())

    def check(self, ahead: int, running: int) -> None:
        """A row waits for those ahead, then runs for as long as the running take to turn over."""
        if min(ahead, finished := len(self._times) - 1) < _LEAST_ROWS:
            return
        now = time.monotonic()
        needed, left = (ahead + running) * (now - self._times[0]) / finished, _deadline.get() - now
        if needed * _MARGIN > left:
            raise overloaded(
                f"with {ahead} rows ahead this request would take about {needed:.1f} s, and its "
                f"deadline is in {max(left, 0):.1f} s; try again later"
            )
