"""One timeout over all the calls that a method makes."""

import time

_FOREVER = 1e8  # gRPC overflows on timeouts far above this, and takes them for long past.
_ROUNDING = 0.002  # It keeps time in milliseconds.


class Deadline:
    def __init__(self, timeout: float | None):
        self._end = None if timeout is None or timeout > _FOREVER else time.monotonic() + timeout

    @property
    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)

    @property
    def passed(self) -> bool:
        return self._end is not None and time.monotonic() > self._end - _ROUNDING
