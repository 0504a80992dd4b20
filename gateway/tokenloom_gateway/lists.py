"""Runs the requests of one list, a few more at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import decoding
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.slices import give_way

T = TypeVar("T")
_BEGUN_AT_ONCE = 32


async def run_list(
    requests: Sequence[pb.GenerateRequest],
    run: Callable[[int], Awaitable[T]],
    sequences: int,
    caller: Caller,
) -> list[T]:
    """Runs each by its index, as many at once as stay within that many sequences."""
    places = asyncio.Semaphore(
        sequences // max(map(decoding.sequence_count, requests), default=1) or 1
    )

    async def one(index: int) -> T:
        async with places:
            if index >= _BEGUN_AT_ONCE:  # All of a long list at once would stall the event loop.
                await give_way(caller)
            return await run(index)

    return await all_of(map(one, range(len(requests))))
