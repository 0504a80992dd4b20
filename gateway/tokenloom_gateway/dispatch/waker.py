"""Tells requests of their new tokens a few at a time.

gRPC accepts one call, and reads one message of each worker, every few turns of the event loop.
If every stream were served in each turn, a gateway that is behind would starve both. This way its
turns stay short, and the tokens of a stream that has to wait join into one delta.
"""

import asyncio
from collections import OrderedDict

PER_TURN = 16


class Waker:
    def __init__(self) -> None:
        self._line: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._filled = asyncio.Event()

    def wake(self, event: asyncio.Event) -> None:
        self._line[event] = None
        self._filled.set()

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            while self._line:
                for _ in range(min(PER_TURN, len(self._line))):
                    self._line.popitem(last=False)[0].set()
                await asyncio.sleep(0)
            self._filled.clear()
