"""Times a runner's steps, so that its cost model follows the machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.cache.state import Segment
from tokenloom_model.cache.table import ints
from tokenloom_model.decoding.single import GREEDY
from tokenloom_model.scheduling.costs import DENSE, Load, Sparsity, StepCost, log_error
from tokenloom_model.scheduling.plan import Chunk, DraftQuery, Runner, Step
from tokenloom_model.scheduling.queries import Choice, ChunkOutput, Query

_TRIALS = 3
_TRIAL_SECONDS = 0.15  # Once the trials have taken this long, no more are begun.
_PACE_GAIN = 0.1


@dataclass
class Clock:
    """Runners that share one have costs in one unit, even if some sit out a busy spell."""

    now: Callable[[], float]
    pace: float = 1.0  # How much slower the machine is than when the costs were first measured.


class MeteredRunner(Runner):
    def __init__(self, runner: Runner, cost: StepCost, clock: Clock, sets_pace: bool = False):
        self.cost, self.overlaps = cost, runner.overlaps
        self._runner = runner
        self._clock = clock
        self._sets_pace = sets_pace
        self._owed = 0.0  # Spent on the last step's drafts since it ended. The next is charged.

    def run(self, step: Step) -> list[ChunkOutput]:
        start, self._owed = self._clock.now() - self._owed, 0.0
        outputs = self._runner.run(step)
        seconds, load = (self._clock.now() - start) / self._clock.pace, Load.of(step.chunks)
        if self._sets_pace:
            self._clock.pace *= math.exp(_PACE_GAIN * log_error(seconds, self.cost.seconds(load)))
        self.cost.learn(load, seconds)
        return outputs

    def start(self, step: Step) -> None:
        self._runner.start(step)  # Overlapped steps cannot be timed apart.

    def read(self, step: Step) -> Callable[[], list[ChunkOutput]]:
        return self._runner.read(step)

    def answer_drafts(self, queries: list[DraftQuery]) -> list[list[Choice]]:
        return self._runner.answer_drafts(queries)

    def redo(self, segments: list[Segment]) -> None:
        start = self._clock.now()
        self._runner.redo(segments)
        self._owed = self._clock.now() - start


def measure(
    runner: Runner,
    clock: Clock,
    most_tokens: int,
    key_share: float,
    groups: int = 1,
    sparsity: Sparsity = DENSE,
) -> StepCost:
    """Times steps of one token and of a block of them. It overwrites the cache's first blocks."""
    many = min(BLOCK_SIZE, most_tokens)
    prompt, blocks = list(range(many)), ints(range(groups))  # Equal tokens would share experts.

    def seconds(tokens: int) -> float:
        step = Step([Chunk(prompt, n, n + 1, blocks, Query(GREEDY)) for n in range(tokens)])
        start = clock.now()
        runner.run(step)
        return max(clock.now() - start, 1e-6)

    deadline = clock.now() + _TRIAL_SECONDS
    one = block = math.inf
    for _ in range(_TRIALS):
        block, one = min(block, seconds(many)), min(one, seconds(1))
        if clock.now() > deadline:
            break
    # Against noise: no step is quicker than a smaller one, or slower than its parts.
    one = min(one, block)
    fetched = 1 + sparsity.in_experts * sparsity.further_experts(many)  # Against one token.
    token = math.sqrt(max(block**2 - (one * fetched) ** 2, 0) / max(many**2 - fetched**2, 1))
    token = max(one / 64, min(token, 0.95 * one))
    return StepCost(math.sqrt(one**2 - token**2), token, key_share, sparsity)
