"""Puts an engine together: with a cost model and speculation, where the runner suits them."""

import time

from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.draft_model import LoadedDraft
from tokenloom_model.engine import Engine
from tokenloom_model.runners.metered import Clock, MeteredRunner, measure
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.runners.runnable import Runnable
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.speculation.advisor import Advisor
from tokenloom_model.speculation.drafters import Drafter, DraftModel, OwnCopy
from tokenloom_model.speculation.speculator import Speculator

_ROUGH_SHARE = 0.25  # The rough copy's bytes, against the model's.


def assemble(
    model: Runnable,
    runner: Runner,
    pool: BlockPool,
    context: int,
    settings: WorkerSettings,
    draft: LoadedDraft | None = None,
) -> Engine:
    """The runner is warm, and its cache holds nothing yet."""
    sizes = settings.sizes()
    limits = sizes.step_tokens, sizes.max_sequences
    # Where a step's shape shows in the answers, the clock must have no say in it.
    if not (isinstance(runner, PagedRunner) and model.exact):
        return Engine(Scheduler(pool, *limits), runner)
    clock = Clock(time.perf_counter)

    def metered(each: Runner, context: int, block_share: float) -> MeteredRunner:
        cost = measure(each, clock, context, block_share / BLOCK_SIZE)
        return MeteredRunner(each, cost, clock, sets_pace=each is runner)

    share = model.block_bytes / model.weight_bytes
    exact = metered(runner, context, share)
    scheduler = Scheduler(pool, *limits, exact.cost)
    if settings.speculation == "off":
        return Engine(scheduler, exact)
    drafter: Drafter | None = None
    if draft:
        small = metered(draft.runner, draft.context, draft.block_bytes / draft.weight_bytes)
        drafter = DraftModel(small, draft.blocks, draft.context)
    elif settings.own_draft and runner.rough:
        drafter = OwnCopy(metered(runner.rough, context, share / _ROUGH_SHARE))
    advisor = Advisor(exact.cost, sizes.step_tokens, drafter)
    return Engine(scheduler, Speculator(exact, pool, advisor))
