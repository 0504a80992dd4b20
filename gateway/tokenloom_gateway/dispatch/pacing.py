"""Spaces out a busy gateway's trips to another role, so that each carries several requests.

gRPC hands over new calls one at a time, so they would otherwise never meet in a batch.
"""

import asyncio
import time

GAP_SECONDS = 0.005
FREE_AT_ONCE = 16


class Pacer:
    """Below one trip in each gap on average, nothing waits."""

    def __init__(self) -> None:
        self._due = 0.0

    async def wait(self) -> None:
        now = time.monotonic()
        self._due = max(self._due, now - FREE_AT_ONCE * GAP_SECONDS) + GAP_SECONDS
        if self._due > now:
            await asyncio.sleep(self._due - now)
