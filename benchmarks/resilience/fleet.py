"""How much one gateway carries when models cost nothing."""

import asyncio
import multiprocessing
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import grpc

from benchmarks import event_loop
from benchmarks.comparison import heading, row
from benchmarks.resilience.fake_workers import FakeWorker
from benchmarks.workload import Prose
from tests.support.cluster import Cluster
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.runtime.checkpoint import read_card
from tokenloom.v1.generation_pb2 import GenerateRequest, ListModelsRequest
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

WORKERS, STREAMS, CONNECTIONS = 100, 1000, 10
SETTLE_SECONDS, SECONDS = 6, 15


async def _read(stub: Any, text: str, counts: Counter[str]) -> None:
    while True:
        request = GenerateRequest(text=text, max_new_tokens=random.randint(300, 900))
        async for delta in stub.GenerateStream(request):
            counts["tokens"] += len(delta.outputs[0].token_ids)
            counts["messages"] += 1


def _run_workers(folder: Path, tokens: list[int], redis_url: str, step_seconds: Any) -> None:
    """In a process of their own, so that reading streams does not slow them."""
    tokenizer_hash, share = read_card(folder).tokenizer_hash, STREAMS // WORKERS * 2
    workers = [FakeWorker("tiny", tokenizer_hash, tokens, share) for _ in range(WORKERS)]

    async def run() -> None:
        async with asyncio.TaskGroup() as group:
            for worker in workers:
                group.create_task(worker.run(redis_url))
            while True:
                for worker in workers:
                    worker.step_seconds = step_seconds.value
                await asyncio.sleep(0.2)

    asyncio.run(run())


async def _run(gateway: Any, step_seconds: Any, prose: Prose) -> None:
    options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
    channels = [grpc.aio.insecure_channel(gateway.address, options) for _ in range(CONNECTIONS)]
    stubs = [GenerationServiceStub(channel) for channel in channels]
    counts: Counter[str] = Counter()

    async def attached() -> int:
        return sum(
            model.workers for model in (await stubs[0].ListModels(ListModelsRequest())).models
        )

    async with asyncio.TaskGroup() as group:
        tasks = []
        while await attached() < WORKERS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for index in range(STREAMS):
            reading = _read(stubs[index % CONNECTIONS], prose.take(32).text, counts)
            tasks.append(group.create_task(reading))
        for steps_a_second in (2, 10, 22, 30):
            step_seconds.value = 1 / steps_a_second
            await asyncio.sleep(SETTLE_SECONDS)
            counts.clear()
            start, cpu = time.monotonic(), sum(gateway.cpu_times()[:2])
            await asyncio.sleep(SECONDS)
            seconds, got = time.monotonic() - start, counts.copy()
            row(
                STREAMS * steps_a_second,
                f"{got['tokens'] / seconds:.0f}",
                f"{got['tokens'] / got['messages']:.1f}",
                f"{(sum(gateway.cpu_times()[:2]) - cpu) / seconds:.0%}",
                await attached(),
            )
        assert "was lost" not in gateway.output()
        for task in tasks:
            task.cancel()
    for channel in channels:
        await channel.close()


def fleet(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        f"One gateway with {WORKERS} fake workers and {STREAMS} streams, {SECONDS} s once settled",
        *("tokens a second offered", "delivered", "tokens a message", "the gateway's CPU"),
        "workers held",
    )
    context = multiprocessing.get_context("spawn")
    step_seconds = context.Value("d", 0.5)
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        gateway = cluster.gateway()
        details = folder, prose.take(1000).ids, cluster.redis_url, step_seconds
        (workers := context.Process(target=_run_workers, args=details, daemon=True)).start()
        cluster.callback(workers.kill)
        event_loop.run(_run(gateway, step_seconds, prose))
