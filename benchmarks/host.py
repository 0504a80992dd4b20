"""The Python that a GPU worker runs for each step, with graphs that do nothing."""

import contextlib
import gc
import random
import time
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor

from benchmarks.bench import Bench
from benchmarks.comparison import heading, ratio, row, spread
from tokenloom_model.backends.ops import CPU, FlatBatch, KvCache, StepLimits, TextModel
from tokenloom_model.cache.layout import ONE_GROUP
from tokenloom_model.cache.pool import BlockPool, blocks_for
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.drafting import timed_engine
from tokenloom_model.engine import Engine
from tokenloom_model.loaded import LoadedModel
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Event, Prefilled, Prompt, Row
from tokenloom_model.serving.loop import EngineLoop, tune_garbage_collector
from tokenloom_model.settings import GPU_SIZES, WorkerSettings

VOCABULARY, CONTEXT = 128_256, 131_072  # As Llama 3.2's.
STEPS = 192
NEW_TOKENS = 2048  # No row ends, though the first decode while the others are read.
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}
_chance = random.Random(0)


class _NoModel:
    layout, predictor, hears = ONE_GROUP, None, False

    def new_cache(self, blocks: int) -> KvCache:
        return KvCache(torch.zeros(1, 1), {})

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        return torch.zeros(1, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.zeros(1, VOCABULARY)


class _FinishedError(Exception):
    """Ends the engine's loop."""


def _engine(blocks: int) -> Engine:
    """As a GPU worker's with the default flags."""
    from tokenloom_model.backends.cuda.runner import graphs  # It loads Triton.
    from tokenloom_model.backends.cuda.runner.runner import StaticRunner

    limits = StepLimits(*GPU_SIZES[:2], CONTEXT)
    with mock.patch.object(graphs, "capture", lambda works, device: [lambda: None for _ in works]):
        runner = StaticRunner(cast(TextModel, _NoModel()), CPU, blocks, limits)
    model = LoadedModel(cast(Any, None), lambda *_: runner, "", 2 << 30, 1 << 19, "", "", True)
    return timed_engine(model, runner, BlockPool(blocks), limits, WorkerSettings(), None)


def milliseconds(rows: int, context: int, penalised: bool = False, turning: bool = False) -> float:
    """For a turn of the engine's loop, once all prompts are read.

    If `turning`, one row leaves and a new one comes in every step.
    """

    def new_row() -> Row:
        prompt = Prompt(_chance.choices(range(VOCABULARY), k=context))
        rules = Rules(NEW_TOKENS, **cast(Any, PENALTIES if penalised else {}))
        return SingleRow(prompt, rules, SamplingParams(1.0, seed=_chance.getrandbits(64)))

    tune_garbage_collector()  # As a worker does.
    loop = EngineLoop(_engine(2 * rows * blocks_for(context + NEW_TOKENS)))
    running = [new_row() for _ in range(rows)]
    coming = [new_row() for _ in range(STEPS + 1) if turning]
    unread, times = set(running), list[float]()

    def publish(events: list[Event]) -> None:
        if unread:
            unread.difference_update(event.row for event in events if isinstance(event, Prefilled))
            return
        times.append(time.thread_time())
        if len(times) > STEPS:
            raise _FinishedError
        if turning:
            running.append(coming.pop())
            loop.remove([running.pop(0)])
            loop.add(running[-1:])

    loop.add(running.copy())
    gc.collect()
    with contextlib.suppress(_FinishedError):
        loop.run(publish)
    return (times[-1] - times[0]) / STEPS * 1e3


def host(bench: Bench) -> None:
    rows, (short, long) = bench.sizes.host_rows, bench.sizes.host_contexts
    cases: dict[str, tuple[Any, ...]] = {
        "nothing else": (rows, short),
        "a long context": (rows, long),
        "penalties": (rows, short, True),
        "both": (rows, long, True),
        "a row leaves and one comes in every step": (rows, short, False, True),
        "fewer rows": (min(rows, 64), short),
    }
    rounds = [[milliseconds(*case) for case in cases.values()] for _ in range(bench.rounds)]
    heading(
        "The host's time for a step on a GPU",
        *("with", "rows", "context", "milliseconds", "against the first"),
    )
    costs = list(zip(*rounds, strict=True))
    for (name, case), own in zip(cases.items(), costs, strict=True):
        row(name, *case[:2], spread(own, ".2f"), ratio(own, costs[0]))
