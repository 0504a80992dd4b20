"""Starts the rows of a stalled worker on others too. Answers are exact, so either may win.

The second try is a *twin*: an attempt of its own, which lasts only until the next token.
"""

import copy
import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tokenloom_gateway.dispatch.attempts import Attempt
from tokenloom_gateway.dispatch.registry import Worker

# The budget is one worker's places for so many workers, and fills up again in so many seconds.
_WORKERS_A_BUDGET, _REFILL_SECONDS = 8, 60.0
_log = logging.getLogger(__name__)


class Hedger:
    """For one fingerprint. Overload cannot feed it: twins need idle places, and have a budget."""

    def __init__(self) -> None:
        self._spent = 0.0  # As a share of the budget.
        self._counted = time.monotonic()

    def twins(self, workers: Sequence[Worker], attempts: Mapping[int, Attempt]) -> list[Attempt]:
        """New ones, each with a home, to be queued at once."""
        now = time.monotonic()
        self._spent = max(0.0, self._spent - (now - self._counted) / _REFILL_SECONDS)
        self._counted = now
        stalled = [worker for worker in workers if worker.stalled]
        if not 0 < 2 * len(stalled) <= len(workers):  # If most seem so, the fault may be ours.
            return []
        coming = Counter(a.home for a in attempts.values() if a.home and not a.owner)
        free = {
            worker: worker.hello.max_sequences - worker.rows - coming[worker]
            for worker in workers
            if worker.can_be_home and worker.has_room(bulk=False)
        }
        twins = []
        for worker in stalled:
            budget = worker.hello.max_sequences * max(1, len(workers) // _WORKERS_A_BUDGET)
            for attempt in _movable(worker, attempts):
                width = attempt.row.beams.width or 1
                able = (each for each in free if attempt.needs <= each.abilities)
                home = max(able, key=free.__getitem__, default=None)
                if home and free[home] >= width and self._spent + width / budget <= 1 + 1e-9:
                    free[home] -= width
                    self._spent += width / budget
                    twins.append(_twin(attempt, home))
        if twins:
            model = workers[0].hello.model
            _log.warning("A worker for %s has stalled; hedging %d rows", model, len(twins))
        return twins


def _movable(worker: Worker, attempts: Mapping[int, Attempt]) -> Iterator[Attempt]:
    """Nobody waits for a bulk row's next token. One with a strike may be what stalls workers."""
    for attempt in map(attempts.__getitem__, worker.claims):
        resumable = worker.hello.exact or not any(attempt.tokens.values())
        if resumable and not (
            attempt.twin or attempt.original or attempt.strikes or attempt.job.bulk
        ):
            yield attempt


def _twin(original: Attempt, home: Worker) -> Attempt:
    """It shares the original's tokens, and whatever its worker sends is recorded there."""
    row = copy.deepcopy(original.row)
    original.twin = replace(original, row=row, outputs={}, original=original, home=home)
    return original.twin
