"""Continuous batching: rows join at any step, and leave the moment they finish."""

import math
from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from tokenloom_model.cache.layout import ONE_GROUP, CacheLayout
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.scheduling.costs import StepCost
from tokenloom_model.scheduling.encoder_queue import EncoderQueue
from tokenloom_model.scheduling.pacing import encoder_limit, prompt_limit
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import ChunkOutput, Query
from tokenloom_model.scheduling.ranking import Standing
from tokenloom_model.scheduling.residency import Residency
from tokenloom_model.scheduling.rows import Event, Failure, Prefilled, Row
from tokenloom_model.scheduling.tiers import StarvationWatch, Tier


@dataclass(slots=True)
class _Budget:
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
        return max(min(self.tokens, self.prompt_tokens), 0)


class Scheduler:
    """Interactive rows rank above bulk ones, and each tier is in the order of `ranking`."""

    def __init__(
        self,
        blocks: BlockPool,
        step_tokens: int,
        max_sequences: int,
        cost: StepCost | None = None,
        layout: CacheLayout = ONE_GROUP,
    ):
        """With a `cost`, prefill goes slowly enough that other rows' tokens keep coming."""
        self.blocks = blocks
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self._cost = cost
        self.layout = replace(layout, step_tokens=step_tokens)
        self._interactive = Tier(max_sequences, blocks.size // len(layout.groups))
        self._bulk = Tier(max_sequences, blocks.size // len(layout.groups))
        self._tiers = self._interactive, self._bulk
        self._encoder = EncoderQueue(blocks)
        self._residency = Residency(blocks, *self._tiers, self._encoder)
        self._paused: set[Row] = set()  # They hold blocks, but had no place in the last step.
        self._watch = StarvationWatch()
        self._promoted: Row | None = None
        self._planned: set[Sequence] = set()  # In the last plan.
        self._under_way: Plan | None = None  # Looked ahead of, and not yet committed.
        self._keeps_all = not (layout.windows or layout.state_blocks)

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
        yielded = sum(len(table.held) for row in self._bulk.running for table in row.tables)
        return self._fits([self._interactive], self.blocks.available + yielded)

    @property
    def has_bulk_room(self) -> bool:
        """Whether it could start every waiting row and one more, or has no bulk row to promote."""
        return not self._bulk or self._fits([*self._tiers], self.blocks.available)

    @property
    def spare_blocks(self) -> int:
        """How many could be taken, and leave the running rows their prompts and a block more."""
        growth = sum(row.width for tier in self._tiers for row in tier.running)
        return self.blocks.available - self._residency.promised - growth * len(self.layout.groups)

    def tokens_in(self, blocks: int) -> int:
        """How many tokens so many blocks hold for every layer."""
        return blocks // len(self.layout.groups) * BLOCK_SIZE

    def longest_sequence(self, context: int) -> int:
        """That the cache can hold. Windows let it pass `tokens_in`, as far as the context."""
        lengths = range(1, max(context, self.tokens_in(self.blocks.size)) + 1)
        return bisect_right(lengths, self.blocks.size, key=self.layout.peak_blocks)

    def peak_blocks(self, row: Row) -> int:
        return self._layout_for(row)[0]

    def can_run(self, row: Row) -> bool:
        return row.width <= self.max_sequences and self.peak_blocks(row) <= self.blocks.size

    def lay_out(self, row: Row) -> None:
        """Settles the names of its blocks. `add` does this too."""
        _, layout = self._layout_for(row)
        for sequence in row.sequences:
            sequence.lay_out(layout, len(row.prompt.tokens))
            sequence.rescale(self.blocks)

    def add(self, row: Row) -> None:
        assert self.can_run(row)
        self.lay_out(row)
        (self._bulk if row.bulk else self._interactive).add(row)
        row.scheduled = True

    def remove(self, row: Row) -> None:
        if row in (tier := self._residency.tier(row)):
            self._residency.release(row)
            self._paused.discard(row)
            tier.remove(row)
            row.scheduled = False

    def plan(self) -> Plan:
        self._promote()
        self._interactive.rank(self.max_sequences)
        self._bulk.rank(max(0, self.max_sequences - self._interactive.width))
        budget = _Budget(self.max_sequences, self.step_tokens, self.step_tokens)
        if self._cost:
            budget.prompt_tokens = prompt_limit(self._cost, *self._tiers, self.step_tokens)
        for tier in self._tiers:
            self._schedule_tier(tier, budget)
        self._paused = {
            row
            for tier in self._tiers
            for row in tier.running.keys() - budget.rows
            if not tier.standings[row].places
        }
        self._planned = budget.sequences
        # The encoder gets what the decoders leave, so a clip never stalls another's tokens.
        if self._encoder:
            running = (row for tier in self._tiers for row in tier.running)
            limit = encoder_limit(budget.rows, running, self.step_tokens)
            budget.plan.step.encodings = self._encoder.take(min(budget.tokens, limit))
        return budget.plan

    def look_ahead(self, plan: Plan) -> bool:
        """Lets the next step be planned before this one is committed, if all its rows allow that.

        The step counts as computed, since a device runs steps in order. A placeholder stands for
        each token that it draws. A row that the token ends then takes one step too many.
        """
        if not all(row.predictable for row, _ in plan.owners):
            return False
        rescale_after, index = self.layout.rescale_after, 0
        for (row, sequence), chunk in zip(plan.owners, plan.step.chunks, strict=True):
            if row.scheduled:
                self._advance(row, sequence, chunk)
                if sequence.streaming and rescale_after != chunk.end < row.max_length - 1:
                    sequence.tokens.append(~index)
            index += 1  # noqa: SIM113 (faster)
        self._under_way = plan
        return True

    def ask(self, plan: Plan) -> None:
        """Makes the queries that depend on the step before, now that it is committed."""
        for index in plan.unasked:
            row, sequence = plan.owners[index]
            if row.scheduled:
                query = row.query(sequence)
                plan.step.chunks[index] = plan.step.chunks[index]._replace(query=query)

    def commit(self, plan: Plan, outputs: list[ChunkOutput]) -> list[Event]:
        events: list[Event] = []
        for (row, sequence), chunk, output in zip(
            plan.owners, plan.step.chunks, outputs, strict=True
        ):
            if not row.scheduled:
                continue
            if plan is not self._under_way:
                self._advance(row, sequence, chunk)
            elif sequence.tokens[-1] < 0:
                sequence.tokens.pop()
            if output.scored:
                row.prompt_logprobs += output.scored
            if chunk.end == len(sequence.tokens):
                self._conclude(row, sequence, output, events)
        self._under_way = None
        return events

    def _layout_for(self, row: Row) -> tuple[int, CacheLayout]:
        """The one under which the row's peak is lower, with that peak.

        Beams that free old blocks may each have to compute the prompt again after a preemption.
        Those that keep them can count on sharing it.
        """
        freeing = row.width * self.layout.peak_blocks(row.max_length) + row.cross_blocks
        keeping = row.peak_blocks * len(self.layout.groups)
        keeping += 2 * row.width * self.layout.state_blocks
        if freeing <= keeping:
            return freeing, self.layout
        return keeping, self.layout.without_windows

    def _fits(self, tiers: list[Tier], available_blocks: int) -> bool:
        if sum(map(len, tiers)) >= self.max_sequences:
            return False  # So the rest never looks at more rows than can run.
        rows = [row for tier in tiers for row in tier if not row.sequences[0].streaming]
        streaming = sum(map(len, tiers)) - len(rows)
        waiting = [row for tier in tiers for row in tier.waiting]
        return (
            sum(tier.width for tier in tiers) < self.max_sequences
            and streaming + sum(row.pending for row in rows if row.ready) < self.step_tokens
            and sum(row.blocks_to_come for row in waiting) < available_blocks
            and self._encoder.has_room(sum(not row.ready for row in waiting))
        )

    def _promote(self) -> None:
        """A starved bulk row joins the interactive ones as their newest. One at a time does."""
        if self._promoted and self._promoted in self._interactive:
            return
        self._promoted = row = self._watch.starved(self._bulk)
        if row:
            self._interactive.add(row, running=row in self._bulk.running)
            self._bulk.remove(row)

    def _schedule_tier(self, tier: Tier, budget: _Budget) -> None:
        """The rows that are sure of a place go first, and any other takes what they leave."""
        budget.short_of_blocks.clear()
        self._admit_leaders(tier, budget)
        prefilling, set_aside = [], 0
        for row in tier.placed:
            if budget.tokens > set_aside and self._stream(row, budget):
                continue
            if row not in tier.running or not row.decoding:
                prefilling.append(row)
                if row in tier.running and row.ready:
                    # Rows that rank lower must not decode its whole share of the step away.
                    set_aside = min(set_aside + row.pending, budget.for_prompts // 2)
            else:
                self._schedule(
                    row, budget, min(tier.standings[row].places, budget.tokens - set_aside)
                )
        self._prefill(tier, prefilling, budget)
        if set_aside or len(tier.placed) < tier.width:
            for row in tier.standings:
                if not (budget.places and budget.tokens):
                    break
                if row in tier.running:
                    self._schedule(row, budget, budget.places)

    def _stream(self, row: Row, budget: _Budget) -> bool:
        """What `_schedule` comes to for nearly every row of a step. Returns whether it did."""
        sequence = row.sequences[0]
        end = sequence.computed + 1
        if not sequence.streaming or end != len(sequence.tokens):
            return False
        if end % BLOCK_SIZE == 1 or sequence.state:
            if self.blocks.available < len(self.layout.groups) + self.layout.state_blocks:
                return False
            sequence.extend(self.blocks, end, row.cache_owner)
        plan = budget.plan
        query = row.steady_query or self._query(row, sequence, plan)
        plan.step.chunks.append(Chunk.streamed(row, sequence, query))
        plan.owners.append((row, sequence))
        budget.rows.add(row)
        budget.sequences.add(sequence)
        budget.places -= 1
        budget.tokens -= 1
        return True

    def _query(self, row: Row, sequence: Sequence, plan: Plan) -> Query | None:
        """For the plan's next chunk."""
        if row.steady_query or sequence.tokens[-1] >= 0:
            return row.steady_query or row.query(sequence)
        plan.unasked.append(len(plan.owners))
        return None

    def _admit_leaders(self, tier: Tier, budget: _Budget) -> None:
        """Admits each flow's next row before any row is planned, since it may need their blocks."""
        seen: set[Hashable] = self._residency.flows_under_way(tier)
        for row in tier.placed if tier.waiting else ():
            if row in tier.waiting and (flow := tier.standings[row].flow) not in seen:
                seen.add(flow)
                if self._admit(tier, row, budget) and row.ready:
                    for sequence in row.sequences:
                        sequence.reuse_prefix(self.blocks, row.cache_owner)

    def _prefill(self, tier: Tier, rows: list[Row], budget: _Budget) -> None:
        """Callers take turns at the step's budget, so that no long prompt holds up another's."""
        senders = {row: (row.caller, tier.standings[row].flow) for row in rows}
        tier.turns.begin_round(senders.values())
        for row in sorted(rows, key=lambda row: tier.turns.order(*senders[row])):
            if not budget.for_prompts:
                break
            if row in tier.running or self._admit(tier, row, budget):
                self._schedule(row, budget, tier.standings[row].places)
                if row in budget.rows:
                    tier.turns.serve(*senders[row])

    def _admit(self, tier: Tier, row: Row, budget: _Budget) -> bool:
        standing = tier.standings[row]
        if not all(map(standing.may_pass, budget.short_of_blocks)):
            return False
        # One that has just been preempted starts again only when its last token is known.
        unsettled = self._under_way and (row, row.sequences[0]) in self._under_way.owners
        if not (admitted := not unsettled and self._residency.admit(row, budget.rows)):
            budget.short_of_blocks.append(standing)
        return admitted

    def _schedule(self, row: Row, budget: _Budget, places: int) -> None:
        """Adds as much of the row as places, budget and blocks allow."""
        for sequence in row.sequences if row.ready else ():
            decoding = sequence.decoding
            allowed = budget.tokens if decoding else budget.for_prompts
            if places <= 0 or not (allowed and sequence.pending) or sequence in budget.sequences:
                continue
            if not decoding:
                sequence.reuse_prefix(self.blocks, row.cache_owner)
            start = sequence.computed
            end = start + min(sequence.pending, allowed)
            if sequence.whole and end < len(sequence.tokens):
                if budget.rows:
                    continue
                end = len(sequence.tokens)  # It has a step to itself.
            needed = sequence.blocks_to_extend(self.blocks, end)
            if not self._residency.make_room(needed, row, budget.rows):
                return
            if row.cached_tokens is None:
                row.cached_tokens = start
            budget.plan.step.copies += sequence.extend(self.blocks, end, row.cache_owner)
            whole = end == len(sequence.tokens)
            query = self._query(row, sequence, budget.plan) if whole else None
            settled = decoding and not sequence.adopted  # This step may be filling those blocks.
            budget.plan.step.chunks.append(Chunk.of(row, sequence, end, query, settled))
            budget.plan.owners.append((row, sequence))
            budget.rows.add(row)
            budget.sequences.add(sequence)
            places -= 1
            budget.places -= 1
            budget.tokens -= min(end - start, budget.tokens)
            budget.prompt_tokens -= 0 if decoding else end - start
        self._residency.settle(row)

    def _advance(self, row: Row, sequence: Sequence, chunk: Chunk) -> None:
        """Counts the chunk as computed."""
        if not sequence.streaming:
            sequence.advance(self.blocks, chunk.end)
            sequence.unscored = sequence.unscored[len(chunk.scored) :]
            sequence.streaming = row.predictable and not (sequence.pending or row.clip)
        elif self._keeps_all and chunk.end % BLOCK_SIZE:
            sequence.computed = chunk.end
        else:
            sequence.accept(self.blocks, 1, row.cache_owner)

    def _conclude(
        self, row: Row, sequence: Sequence, output: ChunkOutput, events: list[Event]
    ) -> None:
        """Gives the row what came of the sequence's last token, and adds to the events."""
        if not row.prompt_reported:
            if any(math.isnan(logprob.value) for logprob in row.prompt_logprobs):
                problem = "the text has no score: the model's logits are not numbers"
                self._fail(Failure(row, problem), events)
                return
            row.prompt_reported = True
            events.append(Prefilled(row, row.cached_tokens or 0, row.prompt_logprobs))

        if output.finding:
            row.note(sequence, output.finding)
        before = row.sequences
        outcome = row.advance(sequence, output.choices)
        if output.accepted:
            sequence.accept(self.blocks, output.accepted, row.cache_owner)
        if row.sequences is not before:
            for table in (table for fork in row.sequences for table in fork.tables):
                self.blocks.share(table.held)
            for parent in before:
                parent.release(self.blocks)
        if isinstance(outcome, Failure):
            self._fail(outcome, events)
            return
        events += outcome
        if row.finished:
            if self._under_way and sequence in self._planned:  # The step too many.
                sequence.accept(self.blocks, 1, row.cache_owner)
            if row.sequences == [sequence] and not row.bulk:
                sequence.keep_tail(self.blocks)
            self.remove(row)
        elif self.layout.rescale_after:
            for each in row.sequences:
                each.rescale(self.blocks)

    def _fail(self, failure: Failure, events: list[Event]) -> None:
        failure.row.finished = True
        self.remove(failure.row)
        events.append(failure)
