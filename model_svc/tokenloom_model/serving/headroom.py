"""Whether there is memory to spare for the prefix cache."""

import math

from tokenloom.runtime.resources import available_memory

_RESERVE = 0.25  # Of what was available at the start.
_CHECK_SECONDS = 1.0


class Headroom:
    """The KV cache claims memory only as it fills, and other processes under the same limit may
    have taken that memory since the cache was sized.
    """

    def __init__(self) -> None:
        self._reserve = available_memory() * _RESERVE
        self._checked = -math.inf
        self._ample = True

    def ample(self, now: float) -> bool:
        if now - self._checked >= _CHECK_SECONDS:
            self._checked, self._ample = now, available_memory() > self._reserve
        return self._ample
