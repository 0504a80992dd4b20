"""The scheduler's time for each row that it plans, with no model behind it."""

import gc
import time

from benchmarks.bench import Bench, prose
from benchmarks.comparison import heading, ratio, row, spread
from tests.support.rows import greedy
from tokenloom.runtime.resources import tune_garbage_collector
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.scheduling.queries import Choice, ChunkOutput
from tokenloom_model.scheduling.scheduler import Scheduler

FEW, MANY = 64, 640
STEPS = 64


def _microseconds(prompts: list[list[int]], running: int) -> float:
    """Counts all that the engine's loop asks of the scheduler in a step, once prompts are read."""
    scheduler = Scheduler(BlockPool(16 * MANY), 32 * MANY, running)
    for ids in prompts:
        scheduler.add(greedy(ids, 2 * STEPS))
    seconds = []
    for _ in range(STEPS + 1):
        readings = [ChunkOutput(choices=[Choice(0)]) for _ in range(running)]
        start = time.thread_time()
        scheduler.commit(scheduler.plan(), readings)
        _ = scheduler.has_room, scheduler.has_bulk_room
        seconds.append(time.thread_time() - start)
    return sum(seconds[1:]) / STEPS / running * 1e6


def planning(bench: Bench) -> None:
    prompts = [prose().take(32).ids for _ in range(MANY)]
    tune_garbage_collector()  # As a worker does, or this process's own objects are counted.
    cases = [(FEW, FEW), (MANY, FEW), (MANY, MANY)]
    rounds = [
        [_microseconds(prompts[:requests], running) for requests, running in cases]
        for _ in range(bench.rounds)
    ]
    gc.unfreeze()
    heading(
        "Planning and committing a step",
        *("running", "waiting", "microseconds a running row", f"against {FEW} requests"),
    )
    costs = list(zip(*rounds, strict=True))
    for (requests, running), own in zip(cases, costs, strict=True):
        row(running, requests - running, spread(own, ".1f"), ratio(own, costs[0]))
