"""Sends the requests and times them."""

import asyncio
import random
import string
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom.client.aio import AsyncClient
from tokenloom.client.results import TokenloomError, Usage


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    rate: float | None  # Arrivals a second. None: each as soon as there is a place.
    prompt_tokens: int
    max_new_tokens: int
    timeout: float


@dataclass
class Timing:
    """In seconds. A request that had to wait for a place at its `rate` counts that wait too."""

    first_token: float = 0.0
    gaps: list[float] = field(default_factory=list)  # One for each later token.
    whole: float = 0.0
    usage: Usage | None = None
    error: TokenloomError | None = None


async def time_one(client: AsyncClient, workload: Workload, start: float) -> Timing:
    # Each letter is at least one token, and no two prompts start alike for the prefix cache.
    text = " ".join(random.choices(string.ascii_letters, k=workload.prompt_tokens))
    timing, last = Timing(), 0.0
    deltas = client.stream(
        text,
        truncate_prompt_tokens=workload.prompt_tokens,
        max_new_tokens=workload.max_new_tokens,
        ignore_eos=True,
        timeout=workload.timeout,
    )
    try:
        async for delta in deltas:
            if tokens := len(delta.token_ids):
                now = time.perf_counter()
                if last:
                    timing.gaps += [(now - last) / tokens] * tokens
                else:
                    timing.first_token = now - start
                last = now
            timing.usage = delta.usage
    except TokenloomError as error:
        timing.error = error
    timing.whole = time.perf_counter() - start
    return timing


async def run(client: AsyncClient, workload: Workload, done: Callable[[Timing], None]) -> None:
    places = asyncio.Semaphore(workload.concurrency)

    async def send(start: float) -> None:
        done(await time_one(client, workload, start))
        places.release()

    due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for _ in range(workload.requests):
            await asyncio.sleep(due - time.perf_counter())
            await places.acquire()
            group.create_task(send(due if workload.rate else time.perf_counter()))
            due += random.expovariate(workload.rate) if workload.rate else 0
