"""Runs one request's long work in short time slices, so that the event loop serves the rest."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, MutableSequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenloom.runtime.padding import Ids
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import FairQueue, FairSemaphore

T = TypeVar("T")
_SLICE_SECONDS = 0.001
_MOST_A_PASS = 32
_IDS_A_STEP = 1 << 14


class _SliceScheduler:
    """Gives sliced work a third of each pass of the event loop: half of what all else took.

    So a quiet gateway answers within a slice or two, and a saturated one starves no long work.
    """

    def __init__(self) -> None:
        self._waiting = FairQueue[asyncio.Future[None]]()
        self._turning: asyncio.AbstractEventLoop | None = None
        self._opened = 0.0

    async def wait(self, caller: Caller) -> None:
        loop = asyncio.get_running_loop()
        self._waiting.add(through := loop.create_future(), caller)
        if self._turning is not loop:
            self._turning = loop
            loop.call_soon(self._admit, loop, 1)
        try:
            await through
        finally:
            self._waiting.discard(through)

    def _admit(self, loop: asyncio.AbstractEventLoop, most: int) -> None:
        """Those admitted run in the next pass, between two calls that time them."""
        if not (count := min(most, len(self._waiting))):
            self._turning = None
            return
        loop.call_soon(self._open)
        for _ in range(count):
            if not (through := self._waiting.pop()).done():
                through.set_result(None)
        loop.call_soon(self._close, loop, count, time.monotonic())

    def _open(self) -> None:
        self._opened = time.monotonic()

    def _close(self, loop: asyncio.AbstractEventLoop, count: int, admitted: float) -> None:
        allowed = max((self._opened - admitted) / 2, _SLICE_SECONDS)
        each = max(time.monotonic() - self._opened, 1e-6) / count
        self._admit(loop, max(min(int(allowed / each), 2 * count, _MOST_A_PASS), 1))


# One of each for the whole process, since there is one interpreter lock to share.
_SCHEDULER = _SliceScheduler()
_THREAD, _THREAD_LOCK = ThreadPoolExecutor(1, "long-work"), FairSemaphore(1)


async def give_way(caller: Caller) -> None:
    """Call it between the slices of long work. Callers take turns at going on."""
    await _SCHEDULER.wait(caller)


async def in_slices(steps: Iterable[T], caller: Caller) -> AsyncIterator[list[T]]:
    """Gives what short steps produce, a slice of time at once. Cancelling ends the work."""
    done: list[T] = []
    end = time.monotonic() + _SLICE_SECONDS
    for step in steps:
        done.append(step)
        if time.monotonic() > end:
            yield done
            await give_way(caller)
            done, end = [], time.monotonic() + _SLICE_SECONDS
    yield done


async def all_in_slices(steps: Iterable[T], caller: Caller) -> list[T]:
    return [step async for done in in_slices(steps, caller) for step in done]


def copy_ids(ids: Ids, field: MutableSequence[int]) -> Iterator[None]:
    """Appends them to a message's field, in short steps."""
    for start in range(0, len(ids), _IDS_A_STEP):
        field.extend(ids[start : start + _IDS_A_STEP].tolist())
        yield


async def in_thread(work: Callable[[], T], caller: Caller) -> T:
    """For bounded work that has no steps. It must let go of the interpreter lock as it goes."""
    async with _THREAD_LOCK.held(caller):
        return await asyncio.get_running_loop().run_in_executor(_THREAD, work)
