"""Keeps the rows' records, and puts each step's choice of drafts to the policy."""

from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.costs import Load, StepCost
from tokenloom_model.scheduling.plan import Plan
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.speculation.acceptance import RowRecord, WorkerRecord
from tokenloom_model.speculation.drafters import Drafter
from tokenloom_model.speculation.policy import (
    MOST_DEVICE_ROWS,
    MOST_LOOKED_UP,
    Offer,
    Orders,
    Terms,
    choose,
)

_HORIZON = 64  # The most steps over which catching up is expected to pay.
_TOKENS_A_STEP = 2  # What a row is expected to yield in each of them.
_RETRIAL_STEPS = 128  # A drafter unused for so long is taken at half its cost for a step.
# Among many rows, drafts must promise this much more. A row that gets ahead saves no step while the
# others go on, so part of what they promise never comes.
_CROWD_MARGIN = 0.15
# Weighing takes time. Once it has found nothing for so many rows, it rests for some steps, or until
# a quarter of the rows have gone.
_CROWD, _REST_STEPS = 4, 7


@dataclass(frozen=True)
class Advice:
    """What to draft, by the index of the plan's chunk."""

    looked_up: dict[int, list[int]] = field(default_factory=dict)
    ordered: dict[int, int] = field(default_factory=dict)  # How many tokens, from the drafter.
    catch_up: int = 0  # How many older tokens the drafter may read.


class Advisor:
    def __init__(
        self,
        cost: StepCost,
        step_tokens: int,
        drafter: Drafter | None = None,
        overlaps: bool = False,
    ):
        """If the runner `overlaps`, each step that is weighed loses that, however few its rows."""
        self.drafter = drafter
        self._overlaps = overlaps
        self._cost = cost
        self._step_tokens = step_tokens
        self._priors = {greedy: WorkerRecord() for greedy in (True, False)}
        self._records: dict[Row, RowRecord] = {}
        self._unused_steps = 0
        self._rest_steps = self._rest_rows = 0

    def is_due(self, rows: int) -> bool:
        """Whether to weigh this step. If not, it counts as one of rest."""
        if rows > MOST_DEVICE_ROWS:
            self._follow([])
            return False
        if self._rest_steps > 0 and rows > self._rest_rows:
            self._rest_steps -= 1
            return False
        return True

    def advise(self, plan: Plan) -> Advice:
        rows = {
            index: row
            for index, (row, _) in enumerate(plan.owners)
            if plan.step.chunks[index].decoding and isinstance(row, SingleRow) and row.draft_room
        }
        if self._overlaps and len(rows) > MOST_DEVICE_ROWS:  # Paused rows have come back.
            rows = {}
        self._follow(list(rows.values()))
        self._rest_steps = self._rest_steps - 1 if len(rows) > self._rest_rows else -1
        if not rows or self._rest_steps >= 0:
            return Advice()
        for record in self._records.values():
            record.step()
        for prior in self._priors.values():
            prior.step()
        terms = self._terms(plan)
        least = terms.least_gain
        offers = [self._offer(row, least) for row in rows.values()]
        orders, plain = choose(offers, terms), terms.certain / terms.step_seconds(0)
        margin = _CROWD_MARGIN * (1 if self._overlaps else 1 - 1 / terms.certain)
        if orders.rate < plain * (1 + margin):
            orders = Orders({}, {}, plain)
        self._unused_steps = 0 if orders.drafter else self._unused_steps + 1
        if (self._overlaps or len(rows) >= _CROWD) and not (orders.lookup or orders.drafter):
            self._rest_steps, self._rest_rows = _REST_STEPS, len(rows) * 3 // 4

        indices = list(rows)
        return Advice(
            {indices[n]: self._look_up(rows[indices[n]], k) for n, k in orders.lookup.items()},
            {indices[n]: length for n, length in orders.drafter.items()},
            self._catch_up(terms) if orders.drafter else 0,
        )

    def judge(self, row: Row, drafted: int, accepted: int) -> None:
        """Takes what became of the drafter's tokens."""
        self._records[row].judge_drafter(drafted, accepted)

    def _follow(self, rows: list[SingleRow]) -> None:
        """A row that misses a step is forgotten, so none needs to be reported gone."""
        self._records = {
            row: self._records.get(row)
            or RowRecord(row.sequences[0].tokens, self._priors[row.greedy])
            for row in rows
        }
        if self.drafter:
            self.drafter.keep_only(self._records)

    def _terms(self, plan: Plan) -> Terms:
        """Prompts must be read some time, so they count only by making drafts dearer."""
        whole = decoding = Load.of(plan.step.chunks)
        if not all(chunk.decoding for chunk in plan.step.chunks):
            decoding = Load.of(chunk for chunk in plan.step.chunks if chunk.decoding)
        certain = int(decoding.read + decoding.unread)
        context = decoding.keys / certain
        prompts = self._cost.seconds(whole) - self._cost.seconds(decoding)
        # Its cost is learnt only from use, so an estimate that is too high would otherwise stay.
        discount = 0.5 if (self._unused_steps + 1) % _RETRIAL_STEPS == 0 else 1.0

        def step_seconds(drafted: int) -> float:
            return self._cost.seconds(whole.plus(context, read=drafted)) - prompts

        @cache
        def round_seconds(rows: int) -> float:
            assert self.drafter
            return discount * self.drafter.cost.seconds(Load(read=rows, keys=rows * context))

        budget = self._step_tokens - int(whole.read + whole.unread)
        return Terms(certain, budget, step_seconds, round_seconds)

    def _offer(self, row: SingleRow, least: float) -> Offer:
        record, room = self._records[row], row.draft_room
        gains = record.lookup_gains(min(room, MOST_LOOKED_UP), least)
        if not self.drafter or (chance := record.drafter_chance) <= least:
            return Offer(gains)
        setup = 0.0
        if lag := self.drafter.lag(row):
            cost, load = self.drafter.cost, Load(read=1)
            seconds = cost.seconds(load.plus(len(row.sequences[0].tokens), unread=lag))
            setup = (seconds - cost.seconds(load)) / min(1 + room // _TOKENS_A_STEP, _HORIZON)
        return Offer(gains, chance, min(room, self.drafter.reach(row)), setup)

    def _look_up(self, row: SingleRow, length: int) -> list[int]:
        guesses = self._records[row].lookup.draft(length)
        return list(takewhile(lambda token: not row.ends_at(token), guesses))

    def _catch_up(self, terms: Terms) -> int:
        """As many tokens as take about one more step, so that no stream stalls for it."""
        assert self.drafter
        each = self.drafter.cost.seconds(Load(unread=self._step_tokens)) / self._step_tokens
        return max(BLOCK_SIZE, min(int(terms.step_seconds(0) / each), self._step_tokens))
