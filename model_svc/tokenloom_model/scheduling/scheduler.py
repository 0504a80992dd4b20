"""Continuous batching: rows join at any step, and leave the moment they finish."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tokenloom_model.cache.pool import BlockPool, blocks_for
from tokenloom_model.scheduling import placement
from tokenloom_model.scheduling.clips import EncoderQueue
from tokenloom_model.scheduling.costs import StepCost
from tokenloom_model.scheduling.pacing import encoder_limit, prompt_limit
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import Reading
from tokenloom_model.scheduling.ranking import Standing
from tokenloom_model.scheduling.residency import Residency
from tokenloom_model.scheduling.rows import Event, Failure, PromptRead, Row
from tokenloom_model.scheduling.sequence import Sequence
from tokenloom_model.scheduling.tiers import StarvationWatch, Tier


@dataclass(slots=True)
class _Step:
    """A plan in the making, and what is left of its budget."""

    places: int
    tokens: int
    prompt_tokens: int  # For sequences that are not decoding.
    plan: Plan = field(default_factory=Plan)
    rows: set[Row] = field(default_factory=set)  # Those with a chunk in it.
    sequences: set[Sequence] = field(default_factory=set)
    short_of_blocks: list[Standing] = field(default_factory=list)  # Of the tier being planned.

    @property
    def for_prompts(self) -> int:
        return min(self.tokens, self.prompt_tokens)


class Scheduler:
    """Interactive rows rank above bulk ones, and each tier is in the order of `ranking`."""

    def __init__(
        self, blocks: BlockPool, step_tokens: int, max_sequences: int, cost: StepCost | None = None
    ):
        """With a `cost`, prompts are read slowly enough that other rows' tokens keep coming."""
        self.blocks = blocks
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self._cost = cost
        self._interactive = Tier(max_sequences, blocks.size)
        self._bulk = Tier(max_sequences, blocks.size)
        self._tiers = self._interactive, self._bulk
        self._encoder = EncoderQueue()
        self._residency = Residency(blocks, *self._tiers, self._encoder)
        self._paused: set[Row] = set()  # They hold blocks, but had no place in the last step.
        self._watch = StarvationWatch()
        self._promoted: Row | None = None

    @property
    def idle(self) -> bool:
        return not any(self._tiers)

    @property
    def preemptions(self) -> int:
        """How many times a row has had to give up its blocks."""
        return self._residency.preemptions

    @property
    def counts(self) -> tuple[int, int]:
        """How many rows run and how many wait. Another thread may ask."""
        paused = len(self._paused)
        running = max(0, sum(len(tier.running) for tier in self._tiers) - paused)
        return running, sum(len(tier.waiting) for tier in self._tiers) + paused

    @property
    def waiting(self) -> frozenset[Row]:
        """The rows that lack blocks or a place."""
        return frozenset((*self._paused, *self._interactive.waiting, *self._bulk.waiting))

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
        (self._bulk if row.bulk else self._interactive).add(row)

    def remove(self, row: Row) -> None:
        if row in (tier := self._residency.tier(row)):
            self._residency.release(row)
            self._paused.discard(row)
            tier.remove(row)

    def plan(self) -> Plan:
        self._promote()
        self._interactive.rank(self.max_sequences)
        self._bulk.rank(max(0, self.max_sequences - self._interactive.width))
        step = _Step(self.max_sequences, self.step_tokens, self.step_tokens)
        if self._cost:
            step.prompt_tokens = prompt_limit(self._cost, *self._tiers, self.step_tokens)
        for tier in self._tiers:
            self._schedule_tier(tier, step)
        self._paused = {
            row
            for tier in self._tiers
            for row in tier.running
            if row not in step.rows and not tier.standings[row].places
        }
        plan = step.plan
        # The encoder gets what the decoders leave, so a clip never stalls another's tokens.
        if self._encoder:
            running = (row for tier in self._tiers for row in tier.running)
            limit = encoder_limit(step.rows, running, self.step_tokens)
            plan.encodings = self._encoder.take(min(step.tokens, limit))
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
            self._interactive.add(row, running=row in self._bulk.running)
            self._bulk.remove(row)

    def _schedule_tier(self, tier: Tier, step: _Step) -> None:
        """The rows that are sure of a place go first, and any other takes what they leave."""
        step.short_of_blocks.clear()
        self._admit_leaders(tier, step)
        reading, set_aside = [], 0
        for row in tier.placed:
            if row not in tier.running or not row.decoding:
                reading.append(row)
                if row in tier.running and row.ready:
                    # Rows that rank lower must not decode its whole share of the step away.
                    set_aside = min(set_aside + row.pending, step.for_prompts // 2)
            else:
                self._schedule(row, step, min(tier.standings[row].places, step.tokens - set_aside))
        self._read_prompts(tier, reading, step)
        if set_aside or len(tier.placed) < tier.width:
            for row in tier.standings:
                if not (step.places and step.tokens):
                    break
                if row in tier.running:
                    self._schedule(row, step, step.places)

    def _admit_leaders(self, tier: Tier, step: _Step) -> None:
        """Admits each flow's next row before any row is planned, since it may need their blocks."""
        seen: set[Hashable] = self._residency.flows_under_way(tier)
        for row in tier.placed if tier.waiting else ():
            if row in tier.waiting and (flow := tier.standings[row].flow) not in seen:
                seen.add(flow)
                if self._admit(tier, row, step) and row.ready:
                    for sequence in row.sequences:
                        placement.reuse_prefix(self.blocks, sequence, row.cache_owner)

    def _read_prompts(self, tier: Tier, rows: list[Row], step: _Step) -> None:
        """Callers take turns at the step's budget, so that no long prompt holds up another's."""
        senders = {row: (row.caller, tier.standings[row].flow) for row in rows}
        tier.turns.begin_round(senders.values())
        for row in sorted(rows, key=lambda row: tier.turns.order(*senders[row])):
            if not step.for_prompts:
                break
            if row in tier.running or self._admit(tier, row, step):
                self._schedule(row, step, tier.standings[row].places)
                if row in step.rows:
                    tier.turns.serve(*senders[row])

    def _admit(self, tier: Tier, row: Row, step: _Step) -> bool:
        standing = tier.standings[row]
        if not all(map(standing.may_pass, step.short_of_blocks)):
            return False
        if not (admitted := self._residency.admit(row, step.rows)):
            step.short_of_blocks.append(standing)
        return admitted

    def _schedule(self, row: Row, step: _Step, places: int) -> None:
        """Adds as much of the row as places, budget and blocks allow."""
        for sequence in row.sequences if row.ready else ():
            decoding = sequence.decoding
            allowed = step.tokens if decoding else step.for_prompts
            if places <= 0 or not (allowed and sequence.pending) or sequence in step.sequences:
                continue
            if not decoding:
                placement.reuse_prefix(self.blocks, sequence, row.cache_owner)
            start = sequence.computed
            end = start + min(sequence.pending, allowed)
            needed = placement.blocks_to_extend(self.blocks, sequence, end)
            if not self._residency.make_room(needed, row, step.rows):
                return
            if row.cached_tokens is None:
                row.cached_tokens = start
            placement.extend(self.blocks, sequence, end, step.plan, row.cache_owner)
            query = row.query(sequence) if end == len(sequence.tokens) else None
            step.plan.chunks.append(Chunk(row, sequence, start, end, query, decoding))
            step.rows.add(row)
            step.sequences.add(sequence)
            places -= 1
            step.places -= 1
            step.tokens -= end - start
            step.prompt_tokens -= 0 if decoding else end - start
        self._residency.settle(row)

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

        if reading.finding:
            row.note(sequence, reading.finding)
        before = row.sequences
        outcome = row.advance(sequence, reading.choices)
        if reading.accepted:
            placement.accept(self.blocks, sequence, reading.accepted, row.cache_owner)
        if row.sequences is not before:
            for fork in row.sequences:
                self.blocks.share(fork.blocks)
            placement.free(self.blocks, before)
        row.finished |= isinstance(outcome, Failure)
        if row.finished:
            if row.sequences == [sequence] and not (row.bulk or isinstance(outcome, Failure)):
                placement.keep_tail(self.blocks, sequence)
            self.remove(row)
        return [*events, outcome] if isinstance(outcome, Failure) else [*events, *outcome]
