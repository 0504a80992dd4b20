"""What every public call passes through: its key, the bound on open calls, and the drain."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable
from itertools import islice
from typing import Any

from tokenloom.runtime.errors import RequestError, overloaded, unavailable
from tokenloom.runtime.tasks import Signal
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import CALLER_NAME, Caller, Callers
from tokenloom_gateway.admission.limits import Allowance

MOST_WRITES = 32
_BLOCKED_SECONDS = 0.05  # A write that takes longer waits for its caller, and not for the gateway.


def stopping() -> RequestError:
    problem = "this gateway is stopping; send or resume the request on another"
    return unavailable(problem, retry_after=0)


class Gate:
    def __init__(self, callers: Callers, write_timeout: float):
        self.draining = asyncio.Event()
        self._callers = callers
        self._write_timeout = write_timeout
        self._open: set[asyncio.Timeout] = set()
        self._calls = Allowance(limits.MAX_OPEN_CALLS, "open calls")
        self._closed = Signal()
        # When each write began, oldest first. A timer for each would cost as much as a token does.
        self._writes: dict[asyncio.Task[Any], float] = {}
        self._watching = False

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.asynccontextmanager
    async def admitted(self, authorization: str, peer: str) -> AsyncIterator[Caller]:
        """Raises RequestError at the start, or in the middle if `cut_off` comes first."""
        caller = self._callers.identify(authorization, peer)
        CALLER_NAME.set(caller.name)
        try:
            async with asyncio.timeout(None) as cut:
                self._open.add(cut)
                with caller.calling(), self._calls.claim(caller.name, 1):
                    yield caller
        except TimeoutError:
            if cut.expired():
                raise stopping() from None
            raise
        finally:
            self._open.discard(cut)
            self._closed.notify()

    async def delivered(self, write: Awaitable[object]) -> None:
        """Waits for a write to the caller, but not for a caller that has stopped reading."""
        task = asyncio.current_task()
        assert task
        self._writes[task] = time.monotonic()
        if not self._watching:
            self._cancel_late_writes()
        try:
            await write
        except asyncio.CancelledError:
            if task in self._writes or task.uncancel():
                raise
            problem = f"cancelled: the caller has read nothing for {self._write_timeout:g} s"
            raise overloaded(problem, retry_after=0) from None
        finally:
            self._writes.pop(task, None)

    def congested(self) -> bool:
        if len(self._writes) < MOST_WRITES:
            return False
        began = next(islice(reversed(self._writes.values()), MOST_WRITES - 1, None))
        return time.monotonic() - began < _BLOCKED_SECONDS

    def _cancel_late_writes(self) -> None:
        self._watching = False
        for task, began in list(self._writes.items()):
            if (left := began + self._write_timeout - time.monotonic()) > 0:
                asyncio.get_running_loop().call_later(left, self._cancel_late_writes)
                self._watching = True
                return
            del self._writes[task]
            task.cancel()

    async def emptied(self) -> None:
        while self._open:
            await self._closed.wait()

    async def cut_off(self) -> None:
        for cut in self._open:
            if not cut.expired():
                cut.reschedule(0)
        await self.emptied()
