"""Continuous batching: rows join at any step, oldest first, and leave the moment they finish."""

from collections import OrderedDict

from tokenloom_model.scheduling import placement
from tokenloom_model.scheduling.blocks import BlockPool, blocks_for
from tokenloom_model.scheduling.clips import EncoderQueue
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import Reading
from tokenloom_model.scheduling.rows import Event, Failure, PromptRead, Row


class Scheduler:
    """Every running row is older than every waiting one, and the oldest always makes progress."""

    def __init__(self, blocks: BlockPool, step_tokens: int, max_sequences: int):
        self.blocks = blocks
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.preemptions = 0
        self._waiting: OrderedDict[Row, None] = OrderedDict()
        self._running: OrderedDict[Row, None] = OrderedDict()
        self._running_width = 0
        self._encoder = EncoderQueue()

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting)

    @property
    def has_room(self) -> bool:
        """Whether the next step could start every waiting row and one more."""
        width = self._running_width + sum(row.width for row in self._waiting)
        tokens = sum(row.pending for row in (*self._running, *self._waiting) if row.ready)
        blocks = sum(blocks_for(s.pending) for row in self._waiting for s in row.sequences)
        clips = [row.clip for row in self._waiting if row.clip]
        return (
            width < self.max_sequences
            and tokens < self.step_tokens
            and blocks + sum(len(clip.keys) for clip in clips) < self.blocks.available
            and self._encoder.has_room(len(clips))
        )

    def add(self, row: Row) -> None:
        assert row.peak_blocks <= self.blocks.size
        assert row.width <= self.max_sequences
        self._waiting[row] = None

    def remove(self, row: Row) -> None:
        self._waiting.pop(row, None)
        if row in self._running:
            del self._running[row]
            self._running_width -= row.width
            placement.free(self.blocks, row.sequences)
            if row.clip:
                self._encoder.discard(row.clip)
                placement.free_clip(self.blocks, row.clip)

    def plan(self) -> Plan:
        plan = Plan()
        budget = self.step_tokens
        for row in list(self._running):
            if row in self._running:
                budget -= self._schedule(row, budget, plan)
        while budget and self._waiting and self._can_admit(row := next(iter(self._waiting))):
            self._admit(row)
            budget -= self._schedule(row, budget, plan)
            if row not in self._running:
                break
        # The encoder gets what the decoders leave, so a clip never stalls another's tokens.
        plan.encodings = self._encoder.take(budget)
        for encoding in plan.encodings:
            if not encoding.clip.pending:
                placement.publish_clip(self.blocks, encoding.clip)
        return plan

    def commit(self, plan: Plan, readings: list[Reading]) -> list[Event]:
        events: list[Event] = []
        for chunk, reading in zip(plan.chunks, readings, strict=True):
            if not chunk.row.finished:
                events += self._commit(chunk, reading)
        return events

    def _can_admit(self, row: Row) -> bool:
        """Asks for room for all its known tokens, so that it is not preempted at once."""
        return (
            self._running_width + row.width <= self.max_sequences
            and placement.blocks_to_start(self.blocks, row) <= self.blocks.available
        )

    def _admit(self, row: Row) -> None:
        del self._waiting[row]
        self._running[row] = None
        self._running_width += row.width
        if row.clip:
            placement.place_clip(self.blocks, row.clip)
            if row.clip.pending:
                self._encoder.add(row.clip)

    def _schedule(self, row: Row, budget: int, plan: Plan) -> int:
        """Adds as much of the row as budget and blocks allow, and returns that many tokens."""
        used = 0
        for sequence in row.sequences if row.ready else ():
            if used == budget or not sequence.pending:
                continue
            if not sequence.blocks:
                placement.reuse_prefix(self.blocks, sequence)
            start = sequence.computed
            end = start + min(sequence.pending, budget - used)
            if not self._make_room(placement.blocks_to_extend(self.blocks, sequence, end), row):
                if not used:  # Otherwise its planned chunks must run first: others may share them.
                    self._preempt(row)
                break
            if row.cached_tokens is None:
                row.cached_tokens = start
            placement.extend(self.blocks, sequence, end, plan)
            query = row.query(sequence) if end == len(sequence.tokens) else None
            plan.chunks.append(Chunk(row, sequence, start, end, query))
            used += end - start
        return used

    def _make_room(self, needed: int, row: Row) -> bool:
        """Preempts rows newer than this one, the newest first, until the blocks are there."""
        while self.blocks.available < needed:
            if (newest := next(reversed(self._running))) is row:
                return False
            self._preempt(newest)
        return True

    def _preempt(self, row: Row) -> None:
        self.remove(row)
        self._waiting[row] = None
        self._waiting.move_to_end(row, last=False)
        self.preemptions += 1

    def _commit(self, chunk: Chunk, reading: Reading) -> list[Event]:
        row, sequence = chunk.row, chunk.sequence
        sequence.computed = chunk.end
        sequence.unscored = sequence.unscored[len(reading.scored) :]
        row.prompt_logprobs += reading.scored
        if sequence.pending:
            return []
        events: list[Event] = []
        if not row.prompt_reported:
            row.prompt_reported = True
            events.append(PromptRead(row, row.cached_tokens or 0, row.prompt_logprobs))

        before = row.sequences
        outcome = row.advance(sequence, reading.choices)
        if row.sequences is not before:
            for fork in row.sequences:
                self.blocks.share(fork.blocks)
            placement.free(self.blocks, before)
        row.finished |= isinstance(outcome, Failure)
        if row.finished:
            self.remove(row)
        return [*events, outcome] if isinstance(outcome, Failure) else [*events, *outcome]
