"""How much one gateway carries when models cost nothing."""

import asyncio
import multiprocessing
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks import event_loop
from benchmarks.comparison import heading, row
from benchmarks.resilience.fake_workers import FakeWorker
from benchmarks.resilience.light_client import LightClient
from benchmarks.workload import Prose
from tests.support.cluster import Cluster
from tokenloom import AsyncClient
from tokenloom.runtime.checkpoint import read_card
from tokenloom.v1.generation_pb2 import GenerateRequest

WORKERS, STREAMS, CONNECTIONS = 100, 1000, 10
SETTLE_SECONDS, SECONDS = 3, 8
RATES = (2, 4, 6, 8, 12, 16, 20, 40, 80, 160, 320, 640)  # Tokens a second, for each stream.
MOST_STEPS = 40  # A second. A higher rate has several tokens in a step.


def _run_workers(folder: Path, tokens: list[int], redis_url: str, rate: Any) -> None:
    """In a process of their own, so that reading streams does not slow them."""
    tokenizer_hash, share = read_card(folder).tokenizer_hash, STREAMS // WORKERS * 2
    workers = [FakeWorker("tiny", tokenizer_hash, tokens, share) for _ in range(WORKERS)]

    async def run() -> None:
        async with asyncio.TaskGroup() as group:
            for worker in workers:
                group.create_task(worker.run(redis_url))
            while True:
                for worker in workers:
                    worker.step_tokens = -(-rate.value // MOST_STEPS)
                    worker.step_seconds = worker.step_tokens / rate.value
                await asyncio.sleep(0.2)

    asyncio.run(run())


async def _run(gateway: Any, rate: Any, prose: Prose) -> None:
    texts, counts = [prose.take(32).text for _ in range(STREAMS)], Counter[str]()

    def request() -> GenerateRequest:
        return GenerateRequest(text=random.choice(texts), max_new_tokens=random.randint(300, 900))

    async with AsyncClient(gateway.address) as client:

        async def attached() -> int:
            return sum(model.workers for model in await client.list_models())

        while await attached() < WORKERS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        connections = [
            await asyncio.get_running_loop().create_connection(
                lambda: LightClient(STREAMS // CONNECTIONS, request, counts),
                *("127.0.0.1", gateway.port),
            )
            for _ in range(CONNECTIONS)
        ]
        await asyncio.sleep(SETTLE_SECONDS)
        for rate.value in RATES:
            await asyncio.sleep(SETTLE_SECONDS)
            counts.clear()
            start, cpu = time.monotonic(), sum(gateway.cpu_times()[:2])
            await asyncio.sleep(SECONDS)
            seconds, got = time.monotonic() - start, counts.copy()
            row(
                STREAMS * rate.value,
                f"{got['tokens'] / seconds:.0f}",
                f"{got['tokens'] / got['messages']:.2f}",
                f"{got['answers'] / seconds:.0f}",
                f"{got['waited_ms'] / got['begun']:.0f} ms" if got["begun"] else "",
                f"{(sum(gateway.cpu_times()[:2]) - cpu) / seconds:.0%}",
            )
            assert not got["failures"]
        assert (await attached(), "was lost" in gateway.output()) == (WORKERS, False)
        for transport, _ in connections:
            transport.close()


def fleet(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        f"One gateway with {WORKERS} fake workers and {STREAMS} streams, {SECONDS} s once settled",
        *("tokens a second offered", "delivered", "tokens a message", "answers a second"),
        *("first token, mean", "the gateway's CPU"),
    )
    context = multiprocessing.get_context("spawn")
    rate = context.Value("i", RATES[0])
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        gateway = cluster.gateway()
        details = folder, prose.take(1000).ids, cluster.redis_url, rate
        (workers := context.Process(target=_run_workers, args=details, daemon=True)).start()
        cluster.callback(workers.kill)
        event_loop.run(_run(gateway, rate, prose))
