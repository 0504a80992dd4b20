"""A job's progress: rows done, tokens a second and the time left."""

import time
from collections.abc import Callable
from datetime import timedelta


class Meter:
    """Rates are of this run alone, since rows from an earlier one took it no time."""

    def __init__(self, done: int, total: int, clock: Callable[[], float] = time.monotonic):
        self._done_before = self.done = done
        self._total = total
        self._tokens = 0
        self._clock = clock
        self._start = clock()

    def add(self, tokens: int) -> None:
        self.done += 1
        self._tokens += tokens

    @property
    def has_run(self) -> bool:
        return self.done > self._done_before

    @property
    def rate(self) -> str:
        return f"{self._tokens / max(self._clock() - self._start, 1e-9):,.0f} tokens/s"

    def describe(self) -> str:
        rows = f"{self.done:,}/{self._total:,} rows"
        if not self.has_run:
            return rows
        each = (self._clock() - self._start) / (self.done - self._done_before)
        left = timedelta(seconds=round(each * (self._total - self.done)))
        return f"{rows}, {self.rate}, {left} left"
