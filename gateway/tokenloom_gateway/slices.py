"""Long work for one request, done so that the event loop goes on serving the others."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenloom_gateway.callers import Caller
from tokenloom_gateway.turns import Places

T = TypeVar("T")
_SLICE_SECONDS = 0.001
# One of each for the whole process, since there is one interpreter lock to share.
_SLICE = Places(1)
_THREAD, _THREAD_PLACE = ThreadPoolExecutor(1, "long-work"), Places(1)


async def give_way(caller: Caller) -> None:
    """However many wait here, only one goes on in each pass of the loop."""
    async with _SLICE.held(caller):
        await asyncio.sleep(0)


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


async def in_thread(work: Callable[[], T], caller: Caller) -> T:
    """For bounded work that has no steps. It must let go of the interpreter lock as it goes."""
    async with _THREAD_PLACE.held(caller):
        return await asyncio.get_running_loop().run_in_executor(_THREAD, work)
