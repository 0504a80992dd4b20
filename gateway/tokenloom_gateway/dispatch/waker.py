"""Tells requests of their new tokens no faster than deltas can be written.

grpc.aio completes its operations in order. Deltas that were written faster than that would queue up
in front of new calls and workers' messages. So only a few are under way at once, and the tokens of
a stream that has to wait join into one delta.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable

AT_ONCE = 16
BEHIND_SECONDS = 0.5


class Waker:
    def __init__(self, congested: Callable[[], bool]):
        self._congested = congested
        self._waiting: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._filled = asyncio.Event()
        self._busy_since = math.inf

    @property
    def behind(self) -> bool:
        """Whether streams have been waiting, with no break, for so long that it is overload."""
        return time.monotonic() - self._busy_since > BEHIND_SECONDS

    def wake(self, event: asyncio.Event) -> None:
        if not self._waiting:
            self._filled.set()
        self._waiting[event] = None

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            self._busy_since = time.monotonic()
            while self._waiting:
                for _ in range(0 if self._congested() else min(len(self._waiting), AT_ONCE)):
                    self._waiting.popitem(last=False)[0].set()
                await asyncio.sleep(0)
            self._filled.clear()
            self._busy_since = math.inf
