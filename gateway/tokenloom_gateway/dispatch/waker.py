"""Tells requests of their new tokens no faster than deltas can be written.

Under load, grpc.aio completes only one operation in each turn of the event loop. Deltas that were
written faster than that would queue up in front of new calls and workers' messages. So they take
only some of the turns, and the tokens of a stream that has to wait join into one delta.
"""

import asyncio
import time
from collections import OrderedDict

TURNS_EACH = 4
# Turns of the loop cost time too, so a load that cannot fill the queue is not held back.
FREE_A_SECOND, FREE_AT_ONCE = 600, 128


class Waker:
    def __init__(self) -> None:
        self._waiting: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._filled = asyncio.Event()

    def wake(self, event: asyncio.Event) -> None:
        self._waiting[event] = None
        self._filled.set()

    async def run(self) -> None:
        free, counted = float(FREE_AT_ONCE), time.monotonic()
        while True:
            await self._filled.wait()
            now = time.monotonic()
            free, counted = min(free + (now - counted) * FREE_A_SECOND, FREE_AT_ONCE), now
            while self._waiting:
                self._waiting.popitem(last=False)[0].set()
                if free >= 1:
                    free -= 1
                    continue
                for _ in range(TURNS_EACH):
                    await asyncio.sleep(0)
            self._filled.clear()
