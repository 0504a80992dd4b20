"""Continuous batching: rows join at any step, oldest first, and leave the moment they finish."""

from collections import OrderedDict

from tokenloom_model.scheduling.blocks import BlockPool, blocks_for
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.rows import Event, Reading, Row


class Scheduler:
    """Every running row is older than every waiting one, and the oldest always makes progress."""

    def __init__(self, blocks: BlockPool, step_tokens: int, max_sequences: int):
        self.blocks = blocks
        self.step_tokens = step_tokens
        self.max_sequences = min(max_sequences, step_tokens)  # Each needs a token of every step.
        self.preemptions = 0
        self._waiting: OrderedDict[Row, None] = OrderedDict()
        self._running: OrderedDict[Row, None] = OrderedDict()

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting)

    @property
    def has_room(self) -> bool:
        """Whether the next step could start every waiting row and one more."""
        if len(self._running) + len(self._waiting) >= self.max_sequences:
            return False
        waiting = [sequence.pending for row in self._waiting for sequence in row.sequences]
        blocks = sum(blocks_for(tokens) for tokens in waiting)
        return sum(waiting) < self.step_tokens and blocks < self.blocks.available

    def fits(self, row: Row) -> bool:
        return row.peak_blocks <= self.blocks.size

    def add(self, row: Row) -> None:
        assert self.fits(row)
        self._waiting[row] = None

    def remove(self, row: Row) -> None:
        self._waiting.pop(row, None)
        self._running.pop(row, None)
        self._free(row)

    def plan(self) -> Plan:
        plan = Plan()
        budget = self.step_tokens
        for row in list(self._running):
            if row in self._running:
                budget -= self._schedule(row, budget, plan)
        while budget and self._waiting and self._can_admit(row := next(iter(self._waiting))):
            del self._waiting[row]
            self._running[row] = None
            budget -= self._schedule(row, budget, plan)
        return plan

    def commit(self, plan: Plan, readings: list[Reading | None]) -> list[Event]:
        events: list[Event] = []
        for chunk, reading in zip(plan.chunks, readings, strict=True):
            chunk.sequence.computed = chunk.end
            if reading:
                events += chunk.row.advance(chunk.sequence, reading)
                if chunk.row.finished:
                    self.remove(chunk.row)
        return events

    def _can_admit(self, row: Row) -> bool:
        """Asks for room for all its known tokens, so that it is not preempted at once."""
        needed = sum(blocks_for(len(sequence.tokens)) for sequence in row.sequences)
        return len(self._running) < self.max_sequences and needed <= self.blocks.available

    def _schedule(self, row: Row, budget: int, plan: Plan) -> int:
        """Adds as much of the row as the budget allows, and returns how many tokens that is."""
        chunks = []
        left = budget
        for sequence in row.sequences:
            if count := min(sequence.pending, left):
                end = sequence.computed + count
                if not self._make_room(blocks_for(end) - len(sequence.blocks), row):
                    return 0
                while len(sequence.blocks) < blocks_for(end):
                    sequence.blocks.append(self.blocks.take())
                chunks.append(Chunk(row, sequence, sequence.computed, end))
                left -= count
        plan.chunks += chunks
        return budget - left

    def _make_room(self, needed: int, row: Row) -> bool:
        """Preempts the newest rows, to be recomputed later. False if `row` itself had to go."""
        while self.blocks.available < needed:
            newest, _ = self._running.popitem()
            self._free(newest)
            self._waiting[newest] = None
            self._waiting.move_to_end(newest, last=False)
            self.preemptions += 1
            if newest is row:
                return False
        return True

    def _free(self, row: Row) -> None:
        for sequence in row.sequences:
            self.blocks.release(sequence.blocks)
            sequence.blocks, sequence.computed = [], 0
