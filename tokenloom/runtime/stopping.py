"""How a server is told to stop: SIGTERM drains, and SIGINT or a second signal does not wait."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator

from tokenloom.runtime.tasks import running

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stop:
    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self._hurried = asyncio.Event()

    def ask(self, number: int = signal.SIGTERM) -> None:
        if self.asked.is_set() or number == signal.SIGINT:
            self._hurried.set()
        self.asked.set()

    @contextlib.asynccontextmanager
    async def grace(self, seconds: float) -> AsyncIterator[None]:
        """Cuts the block short, with no error, after that long or when hurried."""

        async def hurry() -> None:
            await self._hurried.wait()
            if not deadline.expired():
                deadline.reschedule(0)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds) as deadline, running(hurry()):
                yield
