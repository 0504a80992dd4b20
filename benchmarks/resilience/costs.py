"""The CPU time that a request and a token cost everything but the model worker."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import event_loop
from benchmarks.comparison import heading, row
from benchmarks.resilience.fake_workers import FakeWorker
from benchmarks.workload import Prose
from tests.support.cluster import Cluster
from tests.support.watching import Collector
from tokenloom import AsyncClient
from tokenloom.runtime.checkpoint import read_card

WORKERS, STEP_SECONDS = 4, 0.04
# So slow that little is batched, which makes these the highest costs.
REQUESTS, ARRIVAL_SECONDS = 200, 0.02
STREAMS, TOKENS = 32, 100


class _Meter:
    def __init__(self, cluster: Cluster, processes: list[Any], client: AsyncClient):
        self._store = cluster.store()
        self._processes = processes
        self._client = client
        self.idle = np.zeros(4)  # For each second.

    def _read(self) -> Any:
        """CPU seconds of the gateway, the tokenizer worker and Redis, and Redis's bytes."""
        info = self._store.info()
        redis = info["used_cpu_user"] + info["used_cpu_sys"]
        traffic = info["total_net_input_bytes"] + info["total_net_output_bytes"]
        return np.array([*(sum(each.cpu_times()[:2]) for each in self._processes), redis, traffic])

    async def cost(self, work: Awaitable[object]) -> Any:
        before, start = self._read(), time.monotonic()
        await work
        return self._read() - before - self.idle * (time.monotonic() - start)

    async def send(self, prompts: list[str], tokens: int, streamed: bool = True) -> None:
        async def one(prompt: str) -> None:
            if streamed:
                deltas = self._client.stream(prompt, max_new_tokens=tokens)
                assert sum([len(delta.token_ids) async for delta in deltas]) == tokens
            else:
                await self._client.generate(prompt, max_new_tokens=tokens)

        async with asyncio.TaskGroup() as group:
            for prompt in prompts:
                group.create_task(one(prompt))
                await asyncio.sleep(ARRIVAL_SECONDS)


async def _round(meter: _Meter, short: list[str], long: list[str]) -> dict[str, Any]:
    meter.idle = np.zeros(4)
    meter.idle = await meter.cost(asyncio.sleep(4)) / 4
    costs = {"A worker's message": meter.idle * STEP_SECONDS / WORKERS * [1, 0, 0, 0]}
    request = await meter.cost(meter.send(short, 1)) / REQUESTS
    costs["A request, 32 prompt tokens"] = request
    costs["A request, 1,000 prompt tokens"] = await meter.cost(meter.send(long, 1)) / REQUESTS
    for name, streamed in (("A streamed token", True), ("A token of a whole answer", False)):
        each = await meter.cost(meter.send(short[:STREAMS], TOKENS + 1, streamed)) / STREAMS
        costs[name] = (each - request) / TOKENS * [1, 0, 0, 0]
    return costs


async def _measure(folder: Path, prose: Prose, rounds: int, ratio: float | None) -> None:
    with Cluster(folder) as cluster:
        if ratio is not None:
            collector = cluster.enter_context(Collector())
            cluster.shared_flags = "--log-format=json", "--metrics-port=0"
            cluster.shared_flags += "--otlp-endpoint", collector.url
            sampler = {"SAMPLER": "traceidratio", "SAMPLER_ARG": str(ratio)}
            cluster.env = {f"OTEL_TRACES_{name}": value for name, value in sampler.items()}
            cluster.env["OTEL_BSP_SCHEDULE_DELAY"] = "500"
        cluster.redis()
        tokenizer, gateway = cluster.tokenizer(), cluster.gateway()
        tokenizer_hash, tokens = read_card(folder).tokenizer_hash, prose.take(1000).ids
        short = [prose.take(32).text for _ in range(REQUESTS)]
        long = [prose.take(1000).text] * REQUESTS
        async with AsyncClient(gateway.address) as client, contextlib.AsyncExitStack() as stack:
            for _ in range(WORKERS):
                worker = FakeWorker("tiny", tokenizer_hash, tokens, REQUESTS)
                worker.step_seconds = STEP_SECONDS
                stack.callback(asyncio.create_task(worker.run(cluster.redis_url)).cancel)
            meter = _Meter(cluster, [gateway, tokenizer], client)
            await meter.send(short[:STREAMS], 8)  # Warm-up.
            results = [await _round(meter, short, long) for _ in range(rounds)]
    telemetry = "off" if ratio is None else f"on, {ratio:.0%} traced"
    for name in results[0]:
        *seconds, traffic = (median(each[name][index] for each in results) for index in range(4))
        cells = [f"{each * 1e6:.0f}" if each else "" for each in seconds]
        row(telemetry, name, *cells, f"{traffic:.0f}" if traffic else "")


def costs(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        f"Microseconds of CPU time, with {WORKERS} fake workers; medians of {rounds} rounds",
        *("metrics, JSON logs and traces", "for", "gateway", "tokenizer worker", "Redis"),
        "Redis's bytes",
    )
    for ratio in (None, 0.05, 1.0):
        event_loop.run(_measure(folder, prose, rounds, ratio))
