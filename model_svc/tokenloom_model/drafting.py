"""Gives an engine its cost model and its speculation, with the model that --draft-model names."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import is_export, read_manifest
from tokenloom.runtime.model_config import TextConfig
from tokenloom.runtime.tokenizer_loading import load_tokenizer
from tokenloom_model.backends.ops import Ops, StepLimits
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, blocks_for
from tokenloom_model.chores import Chores
from tokenloom_model.engine import Engine
from tokenloom_model.loaded import LoadedModel
from tokenloom_model.loading import check_model, is_native_text, is_quantised, load_model
from tokenloom_model.runners.metered import Clock, MeteredRunner, measure
from tokenloom_model.scheduling.costs import DENSE
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.settings import AUTO_PRECISION, STORED, WorkerSettings
from tokenloom_model.speculation.advisor import Advisor
from tokenloom_model.speculation.drafters import CopyDrafter, Drafter, DraftModel
from tokenloom_model.speculation.policy import MOST_DEVICE_ROWS
from tokenloom_model.speculation.speculator import Speculator
from tokenloom_model.weights.base import OnRead

_log = logging.getLogger(__name__)
_CACHE_TOKENS, _CACHE_ROWS = 8192, 4  # A draft model pays only while few rows run.
_MEMORY_SHARE = 0.1  # Of what is available, the most that its cache takes.
_INT8_SHARE = 0.25  # The int8 copy's bytes, or at most a predictor's, against the model's.
_INT4_COSTS = 0.3, 0.55  # A first guess at the 4-bit copy's fetching and arithmetic, likewise.


def check_draft(folder: Path, draft: Path, precision: str) -> None:
    """Refuses a pair that their small files rule out."""
    for each, role in ((folder, "the served model"), (draft, "the draft model")):
        if not is_native_text(each):
            raise FatalError(
                f"--draft-model needs text models of a native architecture, and {role} in {each} "
                "is not one"
            )
    check_model(draft, WorkerSettings())
    if precision == AUTO_PRECISION:  # As on the CPU. Loading refuses what a GPU cannot take.
        precision = STORED if is_quantised(folder) else "float32"
    if is_export(draft) and (own := read_manifest(draft).precision) not in ("float32", precision):
        raise FatalError(
            f"--draft-model runs in the worker's precision, {precision}, and the export {draft} "
            f"is in {own}; use the model that it was made from"
        )
    served, drafting = (TextConfig(each).vocab_size for each in (folder, draft))
    if served != drafting:
        problem = f"has {drafting} tokens and the served model has {served}"
    elif load_tokenizer(folder).get_vocab() != load_tokenizer(draft).get_vocab():
        problem = "has other tokens, or gives them other ids"
    else:
        return
    raise FatalError(f"--draft-model needs the served model's vocabulary, and the draft {problem}")


class SmallModel:
    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: OnRead):
        if not ops.speculates:
            raise FatalError(f"--draft-model needs an exact back end, and {ops.name} is not one")
        with ops.loading_draft_model():
            self.model = model = load_model(folder, ops, on_read)
        self.context = TextConfig(folder).context_length
        affordable = int(ops.available_memory() * _MEMORY_SHARE) // model.span_bytes
        wanted = blocks_for(_CACHE_TOKENS) + 2 * _CACHE_ROWS * model.state_spans
        self.blocks = max(1, min(wanted, affordable)) * len(model.layout.groups)
        self.reserved_bytes = self.blocks * model.block_bytes + model.mapped_bytes

    def new_runner(self, limits: StepLimits, blocks: int | None = None) -> Runner:
        """A step of it holds the tokens that it catches up on, and one more for each row."""
        tokens = max(limits.tokens, BLOCK_SIZE) + MOST_DEVICE_ROWS
        own = StepLimits(tokens, MOST_DEVICE_ROWS, self.context)
        return self.model.new_runner(blocks or self.blocks, own)


def timed_engine(
    model: LoadedModel,
    runner: Runner,
    pool: BlockPool,
    limits: StepLimits,
    settings: WorkerSettings,
    small: SmallModel | None,
) -> Engine:
    """The runner is warm, and its cache holds nothing yet."""
    clock = Clock(time.perf_counter)

    def metered(each: Runner, of: LoadedModel, context: int, share: float = 1.0) -> MeteredRunner:
        key_share = of.span_bytes / BLOCK_SIZE / (of.weight_bytes * of.sparsity.read * share)
        sparsity = of.sparsity if share == 1 else DENSE
        most = min(context, limits.tokens, limits.sequences) if runner.overlaps else context
        cost = measure(each, clock, most, key_share, len(of.layout.groups), sparsity)
        return MeteredRunner(each, cost, clock, sets_pace=each is runner)

    exact = metered(runner, model, limits.context)
    pacing = None if runner.overlaps else exact.cost  # A GPU's full step is short enough.
    scheduler = Scheduler(pool, limits.tokens, limits.sequences, pacing, model.layout)
    if settings.speculation == "off":
        return Engine(scheduler, exact)
    drafter: Drafter | None = None
    if small:
        timed = metered(small.new_runner(limits), small.model, small.context)
        drafter = DraftModel(timed, small.blocks, small.context, small.model.layout)
        _log.info("%s drafts for the model", settings.draft_model)
    elif runner.draft_copy and not model.ops.unrounded_bytes:
        drafter = CopyDrafter(metered(runner.draft_copy, model, limits.context, _INT8_SHARE))
        source = "An 8-bit copy of the model" if model.gains_by_a_copy else "The model's predictor"
        _log.info("%s drafts for it", source)
    advisor = Advisor(exact.cost, limits.tokens, drafter, runner.overlaps)

    def make_copy(copy: Runner) -> Iterator[None]:
        """The cache is in use by then, so the copy cannot be timed before it drafts."""
        yield from model.round_drafts()
        advisor.drafter = CopyDrafter(MeteredRunner(copy, exact.cost.scaled(*_INT4_COSTS), clock))
        _log.info("A 4-bit copy of the model now drafts for it")

    chores = Chores(make_copy(runner.draft_copy) if runner.draft_copy and not drafter else None)
    return Engine(scheduler, exact, Speculator(pool, advisor), chores)
