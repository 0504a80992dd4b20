"""How much one gateway carries when models cost nothing."""

import asyncio
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import grpc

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


async def _run(cluster: Cluster, gateway: Any, workers: list[FakeWorker], prose: Prose) -> None:
    options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
    channels = [grpc.aio.insecure_channel(gateway.address, options) for _ in range(CONNECTIONS)]
    stubs = [GenerationServiceStub(channel) for channel in channels]
    counts: Counter[str] = Counter()

    async def attached() -> int:
        return sum(
            model.workers for model in (await stubs[0].ListModels(ListModelsRequest())).models
        )

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(worker.run(cluster.redis_url)) for worker in workers]
        while await attached() < WORKERS:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for index in range(STREAMS):
            reading = _read(stubs[index % CONNECTIONS], prose.take(32).text, counts)
            tasks.append(group.create_task(reading))
        for steps_a_second in (5, 25, 50):
            for worker in workers:
                worker.step_seconds = 1 / steps_a_second
            await asyncio.sleep(SETTLE_SECONDS)
            counts.clear()
            start, cpu, own = time.monotonic(), sum(gateway.cpu_times()[:2]), time.process_time()
            await asyncio.sleep(SECONDS)
            seconds, got = time.monotonic() - start, counts.copy()
            row(
                STREAMS * steps_a_second,
                f"{got['tokens'] / seconds:.0f}",
                f"{got['tokens'] / got['messages']:.1f}",
                f"{(sum(gateway.cpu_times()[:2]) - cpu) / seconds:.0%}",
                f"{(time.process_time() - own) / seconds:.0%}",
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
        *("the load's CPU", "workers held"),
    )
    tokenizer_hash, tokens = read_card(folder).tokenizer_hash, prose.take(1000).ids
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        gateway = cluster.gateway()
        share = STREAMS // WORKERS * 2
        workers = [FakeWorker("tiny", tokenizer_hash, tokens, share) for _ in range(WORKERS)]
        asyncio.run(_run(cluster, gateway, workers, prose))
