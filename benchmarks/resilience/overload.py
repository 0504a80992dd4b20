"""What still gets done when ten times as much is asked."""

import asyncio
import time
from collections import Counter
from pathlib import Path
from statistics import linear_regression
from typing import Any

from benchmarks import event_loop
from benchmarks.comparison import heading, row
from benchmarks.workload import Prose
from tests.support.cluster import Cluster
from tokenloom import AsyncClient, TokenloomError
from tokenloom_gateway.settings import GatewaySettings

PROMPT_TOKENS = NEW_TOKENS = 16
SETTLE_SECONDS, SECONDS = 20, 30
STREAMS = 256  # Enough to keep the worker full.


class _Load:
    def __init__(self, address: str, prose: Prose, timeout: float | None = None):
        self.ended: Counter[str] = Counter()
        self._client = AsyncClient(address, retry_timeout=0)
        self._ids = prose.take(1000).ids
        self._timeout = timeout
        self._sent = 0

    async def _one(self) -> None:
        self._sent += 1  # In each prompt, so that none is found in the prefix cache.
        prompt = [self._sent % 50_000, *self._ids[self._sent % 900 :][: PROMPT_TOKENS - 1]]
        options = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True, "timeout": self._timeout}
        try:
            await self._client.generate(prompt, **options)
            self.ended["OK"] += 1
        except TokenloomError as error:
            self.ended[error.code.name] += 1

    async def closed_loop(self) -> None:
        async def stream() -> None:
            while True:
                await self._one()

        await asyncio.gather(*(stream() for _ in range(STREAMS)))

    async def open_loop(self, per_second: float) -> None:
        start = time.monotonic()
        async with asyncio.TaskGroup() as calls:
            for sent in range(10**9):
                await asyncio.sleep(start + sent / per_second - time.monotonic())
                calls.create_task(self._one())

    async def watch(self, load: Any, settle: float, *processes: Any) -> tuple[float, list[str]]:
        """Completed tokens a second once settled, and each process's memory then and at the end."""
        task = asyncio.create_task(load)
        await asyncio.sleep(settle)
        before = [process.memory_info().rss >> 20 for process in processes]
        self.ended.clear()
        start, counts = time.monotonic(), []
        while time.monotonic() < start + SECONDS:
            await asyncio.sleep(0.02)
            if self.ended["OK"] > (counts[-1][1] if counts else 0):
                counts.append((time.monotonic(), self.ended["OK"]))
        after = [process.memory_info().rss >> 20 for process in processes]
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await self._client.close()
        return _slope(counts) * NEW_TOKENS, [
            f"{a}, {b} MiB" for a, b in zip(before, after, strict=True)
        ]


def _slope(counts: list[tuple[float, int]]) -> float:
    """Requests end in waves, which a plain count over the time would cut at random."""
    return linear_regression(*zip(*counts, strict=True)).slope if len(counts) > 1 else 0.0


async def _run(gateway: Any, worker: Any, prose: Prose) -> None:
    load = _Load(gateway.address, prose)
    peak, memory = await load.watch(load.closed_loop(), SETTLE_SECONDS / 2, gateway, worker)
    row(f"{STREAMS} at a time", f"{peak:.0f}", "100%", 0, 0, *memory)
    offered = 10 * peak / NEW_TOKENS
    filled = GatewaySettings.max_backlog / (0.9 * offered) + 5
    for timeout, settle in ((None, filled), (30, SETTLE_SECONDS * 2)):
        load = _Load(gateway.address, prose, timeout)
        rate, memory = await load.watch(load.open_loop(offered), settle, gateway, worker)
        row(
            f"{offered:.0f} a second"
            + (f", each with a deadline of {timeout} s" if timeout else ""),
            *(f"{rate:.0f}", f"{rate / peak:.0%}"),
            *(load.ended["RESOURCE_EXHAUSTED"], load.ended["DEADLINE_EXCEEDED"], *memory),
        )


def overload(folder: Path, prose: Prose, rounds: int) -> None:
    """It is long enough to even out noise by itself, so it runs once."""
    heading(
        f"Overload: {PROMPT_TOKENS} + {NEW_TOKENS} tokens, one worker of one thread, {SECONDS} s "
        "once settled",
        *("requests", "completed tokens a second", "of peak", "refused", "late"),
        *("gateway, before and after", "worker, before and after"),
    )
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        gateway, worker = cluster.gateway(), cluster.worker()
        event_loop.run(_run(gateway, worker, prose))
