"""The Python that a worker runs for each step, with a model that does nothing."""

import contextlib
import gc
import random
import time
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch import Tensor

from benchmarks.bench import Bench
from benchmarks.comparison import heading, ratio, row, spread
from tokenloom.runtime.resources import tune_garbage_collector
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.ops import CPU, FlatBatch, KvCache, StepLimits
from tokenloom_model.cache.layout import ONE_GROUP
from tokenloom_model.cache.pool import BlockPool, blocks_for
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.drafting import timed_engine
from tokenloom_model.loaded import LoadedModel
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Event, Prefilled, Prompt, Row
from tokenloom_model.serving.loop import EngineLoop
from tokenloom_model.settings import GPU_SIZES, WorkerSettings

LIMITS = StepLimits(*GPU_SIZES[:2], 131_072)
# Llama 3.2's. The CPU's kernels really pick tokens, so they get few to pick from.
VOCABULARY = {"GPU": 128_256, "CPU": 1024}
STEPS = 192
NEW_TOKENS = 2048  # No row ends, though the first decode while the others are read.
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}
_chance = random.Random(0)


class Case(NamedTuple):
    device: str
    rows: int
    context: int
    penalised: bool = False
    turning: bool = False  # Whether a row leaves and a new one comes in every step.


class _NoModel:
    layout, predictor, hears, narrows_early, adapted = ONE_GROUP, None, False, False, False

    def __init__(self, vocab_size: int):
        self._vocab_size = vocab_size

    def new_cache(self, blocks: int) -> KvCache:
        return KvCache(torch.zeros(1, 1), {})

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        return torch.zeros(len(batch.token_ids), 1)

    def logits(self, hidden: Tensor, best: object = None) -> Tensor:
        return torch.zeros(len(hidden), self._vocab_size)

    def redo(self, segments: Tensor, cache: KvCache) -> None:
        """It has no states."""


class _FinishedError(Exception):
    """Ends the engine's loop."""


def _runner(device: str, blocks: int) -> Runner:
    from tokenloom_model.backends.cuda.runner import graphs  # It loads Triton.
    from tokenloom_model.backends.cuda.runner.runner import StaticRunner

    model = _NoModel(VOCABULARY[device])
    if device == "CPU":
        with mock.patch.object(ops := open_backend("auto", 1), "compile", lambda forward: forward):
            return PagedRunner(model, ops, blocks)
    with mock.patch.object(graphs, "capture", lambda works, device: [lambda: None for _ in works]):
        return StaticRunner(model, CPU, blocks, LIMITS)


def _loop(case: Case) -> EngineLoop:
    """As a worker's. On the CPU, drafts would follow from the timings of no model."""
    pool = BlockPool(2 * case.rows * blocks_for(case.context + NEW_TOKENS))
    runner = _runner(case.device, pool.size)
    model = LoadedModel(cast(Any, None), lambda *_: runner, "", 2 << 30, 1 << 19, "", "", True)
    settings = WorkerSettings(speculation="off") if case.device == "CPU" else WorkerSettings()
    tune_garbage_collector()
    return EngineLoop(timed_engine(model, runner, pool, LIMITS, settings, None))


def milliseconds(case: Case) -> float:
    """For a turn of the engine's loop, once all prompts are read."""

    def new_row() -> Row:
        prompt = Prompt(_chance.choices(range(VOCABULARY[case.device]), k=case.context))
        rules = Rules(NEW_TOKENS, **cast(Any, PENALTIES if case.penalised else {}))
        draw = SamplingParams(float(case.device == "GPU"), seed=_chance.getrandbits(64))
        return SingleRow(prompt, rules, draw)

    loop, running = _loop(case), [new_row() for _ in range(case.rows)]
    coming = [new_row() for _ in range(STEPS + 1) if case.turning]
    unread, times = set(running), list[float]()

    def publish(events: list[Event]) -> None:
        if unread:
            unread.difference_update(event.row for event in events if isinstance(event, Prefilled))
            return
        times.append(time.thread_time())
        if len(times) > STEPS:
            raise _FinishedError
        if case.turning:
            running.append(coming.pop())
            loop.remove([running.pop(0)])
            loop.add(running[-1:])

    loop.add(running.copy())
    gc.collect()
    with contextlib.suppress(_FinishedError):
        loop.run(publish)
    gc.unfreeze()
    return (times[-1] - times[0]) / STEPS * 1e3


def host(bench: Bench) -> None:
    rows, (short, long) = bench.sizes.host_rows, bench.sizes.host_contexts
    heading(
        "The host's time for a step, with a model that does nothing",
        *("runner", "rows", "context", "with", "milliseconds", "against the first"),
    )
    for device in VOCABULARY:
        cases = [
            Case(device, rows, n, penalised) for penalised in (False, True) for n in (short, long)
        ]
        cases += [Case(device, rows, short, turning=True), Case(device, min(rows, 64), short)]
        rounds = [list(map(milliseconds, cases)) for _ in range(bench.rounds)]
        costs = list(zip(*rounds, strict=True))
        for case, own in zip(cases, costs, strict=True):
            extra = "penalties" * case.penalised + "a new row each step" * case.turning
            row(*case[:3], extra, spread(own, ".2f"), ratio(own, costs[0]))
