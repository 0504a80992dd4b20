"""Work that was left until after start, done by turns so that it costs requests next to nothing."""

import time
from collections.abc import Callable, Iterator

_BUSY_SHARE = 0.02  # Of the time while requests run.
_FIRST_TURN_SECONDS = 0.1  # A guess.


class Chores:
    def __init__(
        self, turns: Iterator[None] | None = None, clock: Callable[[], float] = time.monotonic
    ):
        self._turns, self._clock = turns, clock
        self._rest_seconds = _FIRST_TURN_SECONDS / _BUSY_SHARE
        self._last_turn = clock()

    @property
    def done(self) -> bool:
        return self._turns is None

    def take_turn(self, busy: bool) -> None:
        """A worker that is never idle still gets them done, slowly."""
        if self._turns is None:
            return
        start = self._clock()
        if busy and start - self._last_turn < self._rest_seconds:
            return
        if next(self._turns, self) is self:
            self._turns = None
        self._last_turn = self._clock()
        self._rest_seconds = (self._last_turn - start) / _BUSY_SHARE
