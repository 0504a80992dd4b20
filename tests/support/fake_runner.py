"""A runner that stores token ids where a model would store keys, so any wrong block shows."""

import random
from dataclasses import replace

from tests.support.overlapping import Overlapping
from tokenloom_model.cache.layout import ONE_GROUP, CacheLayout, Full, Window
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.cache.state import MOST_LOGGED
from tokenloom_model.cache.table import NO_BLOCK
from tokenloom_model.engine import Engine
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Choice, ChunkOutput, Logprob
from tokenloom_model.scheduling.scheduler import Scheduler


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def state(tokens):
    return [list(tokens)] * BLOCK_SIZE


class FakeRunner(Runner):
    def __init__(self, blocks, pick=next_token, layout=ONE_GROUP):
        self.pick, self.layout = pick, layout
        self.cache = [[None] * BLOCK_SIZE for _ in range(blocks)]
        self.steps = []
        self.copies = 0

    @property
    def computed(self):
        return sum(chunk.end - chunk.start for step in self.steps for chunk in step.chunks)

    def run(self, step):
        self.steps.append(step)
        for source, target in step.copies:
            self.cache[target] = self.cache[source].copy()
            self.copies += 1
        for chunk in step.chunks:
            for block, slot, position, key in self.places(chunk):
                if position >= chunk.start:
                    block[slot] = key
            self.advance_state(chunk)
        return [self._read(chunk) for chunk in step.chunks]

    def advance_state(self, chunk):
        """A state is all its tokens, in each of its blocks."""
        assert bool(chunk.states) == bool(self.layout.state_blocks)
        start = chunk.start
        for end, source, target, log in chunk.states:
            assert start <= end <= chunk.end
            assert len(source) == (self.layout.state_blocks if start else 0)
            assert all(self.cache[block] == state(chunk.tokens[:start]) for block in source)
            for blocks, tokens in ((target, chunk.tokens[:end]), (log, chunk.tokens[start:end])):
                for block in blocks:
                    self.cache[block] = state(tokens)
            start = end
        assert start == chunk.end or not chunk.states

    def redo(self, segments):
        for count, source, target, log in segments:
            assert count <= MOST_LOGGED
            for old, new, logged in zip(source, target, log, strict=True):
                self.cache[new] = state(self.cache[old][0] + self.cache[logged][0][:count])

    def answer_drafts(self, queries):
        return pick_after_guesses(self.pick, self.steps[-1], queries)

    def places(self, chunk):
        """Each place that the chunk reads or writes, and what belongs there."""
        kinds, key = self.layout.groups, chunk.rotary_offset
        for position in range(chunk.end):
            # Like a real key, it depends on every token up to its own, and on the rotary table.
            key = hash((key, chunk.tokens[position]))
            for group, kind in enumerate(kinds):
                if position > chunk.start - getattr(kind, "size", chunk.end):
                    block = chunk.blocks[position // BLOCK_SIZE * len(kinds) + group]
                    assert block != NO_BLOCK
                    yield self.cache[block], position % BLOCK_SIZE, position, key + group

    def _read(self, chunk):
        assert all(block[slot] == key for block, slot, _, key in self.places(chunk))
        assert not chunk.scored or chunk.scored.start > chunk.start
        if chunk.query:
            assert bool(chunk.rotary_offset) == self.layout.rescales(chunk.end)
        reading = ChunkOutput(scored=[Logprob(-float(at)) for at in chunk.scored])
        if chunk.query and isinstance(count := chunk.query.pick, int):
            chance = random.Random(hash(tuple(chunk.tokens[: chunk.end])))
            scores = sorted((-chance.random() for _ in range(count)), reverse=True)
            picks = zip(chance.sample(range(12), count), scores, strict=True)
            reading.choices = [Choice(token, score=score) for token, score in picks]
        elif chunk.query:
            reading.choices = [Choice(self.pick(chunk.tokens[: chunk.end - chunk.drafted]))]
        return reading


def pick_after_guesses(pick, step, queries):
    asked = [(step.chunks[each.chunk], each.guess) for each in queries]
    return [[Choice(pick(c.tokens[: c.end - c.drafted + guess + 1]))] for c, guess in asked]


class WatchedScheduler(Scheduler):
    """Notes each plan's chunks, as (row, start, end)."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.plans = []

    def plan(self):
        plan = super().plan()
        if plan.step.chunks or plan.step.encodings:
            pairs = zip(plan.owners, plan.step.chunks, strict=True)
            self.plans.append([(row, chunk.start, chunk.end) for (row, _), chunk in pairs])
        return plan


def fake_engine(
    *rows, blocks=64, step_tokens=64, max_sequences=8, layout=ONE_GROUP, overlaps=False, **cache
):
    pool = BlockPool(blocks, **cache)
    scheduler = WatchedScheduler(pool, step_tokens, max_sequences, layout=layout)
    for row in rows:
        scheduler.add(row)
    runner = FakeRunner(blocks, layout=layout)
    return Engine(scheduler, Overlapping(runner) if overlaps else runner)


HYBRID = replace(ONE_GROUP, state_blocks=3, turn_ends=frozenset({0}))
# Caches with windows, several groups, states, and a length past which every key changes.
LAYOUTS = [
    HYBRID,
    replace(CacheLayout.of([Full(), Window(17)]), state_blocks=1),
    CacheLayout.of([Window(20)]),
    CacheLayout.of([Window(1), Full()]),
    CacheLayout.of([Window(17), Window(17), Full()]),
    CacheLayout.of([Full()], rescale_after=24),
    CacheLayout.of([Full(), Window(9)], rescale_after=32),
]
