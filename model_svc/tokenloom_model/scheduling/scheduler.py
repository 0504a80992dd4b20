"""Continuous batching: rows join at any step, oldest first, and leave the moment they finish."""

from dataclasses import dataclass

from tokenloom_model.scheduling import placement
from tokenloom_model.scheduling.blocks import BlockPool, blocks_for
from tokenloom_model.scheduling.clips import EncoderQueue
from tokenloom_model.scheduling.costs import StepCost
from tokenloom_model.scheduling.pacing import prompt_limit
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import Reading
from tokenloom_model.scheduling.rows import Event, Failure, PromptRead, Row
from tokenloom_model.scheduling.tiers import StarvationWatch, Tier


@dataclass(slots=True)
class _Budget:
    """What is left of a step."""

    tokens: int
    prompt_tokens: int  # For sequences that are not decoding.

    @property
    def for_prompts(self) -> int:
        return min(self.tokens, self.prompt_tokens)


class Scheduler:
    """Interactive rows rank above bulk ones, and then older above newer.

    A row takes room only from those below it, so the first always makes progress.
    """

    def __init__(
        self, blocks: BlockPool, step_tokens: int, max_sequences: int, cost: StepCost | None = None
    ):
        """With a `cost`, prompts are read slowly enough that other rows' tokens keep coming."""
        self.blocks = blocks
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.preemptions = 0
        self._cost = cost
        self._tiers = self._interactive, self._bulk = Tier(), Tier()
        self._running_width = 0
        self._encoder = EncoderQueue()
        self._watch = StarvationWatch()
        self._promoted: Row | None = None

    @property
    def idle(self) -> bool:
        return not any(self._tiers)

    @property
    def counts(self) -> tuple[int, int]:
        """How many rows run and how many wait. Another thread may ask."""
        return sum(len(t.running) for t in self._tiers), sum(len(t.waiting) for t in self._tiers)

    @property
    def has_room(self) -> bool:
        """Whether the next step could start every waiting interactive row and one more."""
        yielded = sum(len(s.blocks) for row in self._bulk.running for s in row.sequences)
        return self._fits([self._interactive], self.blocks.available + yielded)

    @property
    def has_bulk_room(self) -> bool:
        """Whether it could start every waiting row and one more, or has no bulk row to promote."""
        return not self._bulk or self._fits([*self._tiers], self.blocks.available)

    def add(self, row: Row) -> None:
        assert row.peak_blocks <= self.blocks.size
        assert row.width <= self.max_sequences
        (self._bulk if row.bulk else self._interactive).waiting[row] = None

    def remove(self, row: Row) -> None:
        tier = self._tier(row)
        tier.waiting.pop(row, None)
        if row in tier.running:
            del tier.running[row]
            self._running_width -= row.width
            placement.free(self.blocks, row.sequences)
            if row.clip:
                self._encoder.discard(row.clip)
                placement.free_clip(self.blocks, row.clip)

    def plan(self) -> Plan:
        self._promote()
        plan = Plan()
        budget = _Budget(self.step_tokens, self.step_tokens)
        if self._cost:
            budget.prompt_tokens = prompt_limit(self._cost, *self._tiers, self.step_tokens)
        for tier in self._tiers:
            self._schedule_tier(tier, budget, plan)
        # The encoder gets what the decoders leave, so a clip never stalls another's tokens.
        plan.encodings = self._encoder.take(budget.tokens)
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

    def _tier(self, row: Row) -> Tier:
        return self._bulk if row in self._bulk else self._interactive

    def _fits(self, tiers: list[Tier], available_blocks: int) -> bool:
        if sum(map(len, tiers)) >= self.max_sequences:
            return False  # So the rest never looks at more rows than can run.
        rows = [row for tier in tiers for row in tier]
        waiting = [row for tier in tiers for row in tier.waiting]
        blocks = sum(blocks_for(s.pending) for row in waiting for s in row.sequences)
        clips = [row.clip for row in waiting if row.clip]
        return (
            sum(row.width for row in rows) < self.max_sequences
            and sum(row.pending for row in rows if row.ready) < self.step_tokens
            and blocks + sum(len(clip.keys) for clip in clips) < available_blocks
            and self._encoder.has_room(len(clips))
        )

    def _promote(self) -> None:
        """A starved bulk row joins the interactive ones as their newest. One at a time does."""
        if self._promoted and self._promoted in self._interactive:
            return
        self._promoted = row = self._watch.starved(self._bulk)
        if row:
            self.remove(row)
            self._interactive.waiting[row] = None

    def _schedule_tier(self, tier: Tier, budget: _Budget, plan: Plan) -> None:
        for row in list(tier.running):
            if row in tier.running:
                self._schedule(row, budget, plan)
        while budget.for_prompts and tier.waiting:
            if not self._clear_way(row := next(iter(tier.waiting))):
                break
            self._admit(row)
            self._schedule(row, budget, plan)
            if row not in tier.running:
                break

    def _clear_way(self, row: Row) -> bool:
        """Whether it can be admitted, once the bulk rows in an interactive row's way are gone."""
        if row in self._bulk:
            return not self._interactive.waiting and self._can_admit(row)
        while not self._can_admit(row):
            if not self._bulk.running:
                return False
            self._preempt(next(reversed(self._bulk.running)))
        return True

    def _can_admit(self, row: Row) -> bool:
        """Asks for room for all its known tokens, so that it is not preempted at once."""
        return (
            self._running_width + row.width <= self.max_sequences
            and placement.blocks_to_start(self.blocks, row) <= self.blocks.available
        )

    def _admit(self, row: Row) -> None:
        tier = self._tier(row)
        tier.running[row] = tier.waiting.pop(row)
        self._running_width += row.width
        if row.clip:
            placement.place_clip(self.blocks, row.clip)
            if row.clip.pending:
                self._encoder.add(row.clip)

    def _schedule(self, row: Row, budget: _Budget, plan: Plan) -> None:
        """Adds as much of the row as budget and blocks allow."""
        planned = False
        for sequence in row.sequences if row.ready else ():
            decoding = sequence.decoding
            allowed = budget.tokens if decoding else budget.for_prompts
            if not (allowed and sequence.pending):
                continue
            if not sequence.blocks:
                placement.reuse_prefix(self.blocks, sequence)
            start = sequence.computed
            end = start + min(sequence.pending, allowed)
            if not self._make_room(placement.blocks_to_extend(self.blocks, sequence, end), row):
                if not planned:  # Otherwise its chunks must run first: others may share them.
                    self._preempt(row)
                break
            if row.cached_tokens is None:
                row.cached_tokens = start
            placement.extend(self.blocks, sequence, end, plan)
            query = row.query(sequence) if end == len(sequence.tokens) else None
            plan.chunks.append(Chunk(row, sequence, start, end, query, decoding))
            planned = True
            budget.tokens -= end - start
            budget.prompt_tokens -= 0 if decoding else end - start

    def _make_room(self, needed: int, row: Row) -> bool:
        """Preempts rows that rank below this one, the lowest first, until the blocks are there."""
        while self.blocks.available < needed:
            if (lowest := next(reversed(self._bulk.running or self._interactive.running))) is row:
                return False
            self._preempt(lowest)
        return True

    def _preempt(self, row: Row) -> None:
        tier = self._tier(row)
        self.remove(row)
        tier.waiting[row] = None
        tier.waiting.move_to_end(row, last=False)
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
        if reading.accepted:
            placement.accept(self.blocks, sequence, reading.accepted)
        if row.sequences is not before:
            for fork in row.sequences:
                self.blocks.share(fork.blocks)
            placement.free(self.blocks, before)
        row.finished |= isinstance(outcome, Failure)
        if row.finished:
            self.remove(row)
        return [*events, outcome] if isinstance(outcome, Failure) else [*events, *outcome]
