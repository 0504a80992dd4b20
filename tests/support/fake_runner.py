"""A runner that stores token ids where a model would store keys, so any wrong block shows."""

import random

from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.engine import Engine
from tokenloom_model.scheduling.queries import Choice, Logprob, Reading
from tokenloom_model.scheduling.scheduler import Scheduler


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner:
    def __init__(self, blocks, pick=next_token):
        self.pick = pick
        self.cache = [[None] * BLOCK_SIZE for _ in range(blocks)]
        self.plans = []
        self.copies = 0

    @property
    def computed(self):
        return sum(end - start for plan in self.plans for _, start, end in plan)

    def run(self, plan):
        self.plans.append([(chunk.row, chunk.start, chunk.end) for chunk in plan.chunks])
        for source, target in plan.copies:
            self.cache[target] = self.cache[source].copy()
            self.copies += 1
        for chunk in plan.chunks:
            for position in range(chunk.start, chunk.end):
                block = self.cache[chunk.sequence.blocks[position // BLOCK_SIZE]]
                # Like a real key, it depends on every token up to its own.
                block[position % BLOCK_SIZE] = hash(tuple(chunk.sequence.tokens[: position + 1]))
        return [self._read(chunk) for chunk in plan.chunks]

    def _read(self, chunk):
        tokens = chunk.sequence.tokens[: chunk.end]
        stored = [entry for block in chunk.sequence.blocks for entry in self.cache[block]]
        assert stored[: chunk.end] == [hash(tuple(tokens[: n + 1])) for n in range(chunk.end)]
        assert not chunk.scored or chunk.scored.start > chunk.start
        reading = Reading(scored=[Logprob(-float(at)) for at in chunk.scored])
        if chunk.query and isinstance(count := chunk.query.pick, int):
            chance = random.Random(stored[chunk.end - 1])
            scores = sorted((-chance.random() for _ in range(count)), reverse=True)
            picks = zip(chance.sample(range(12), count), scores, strict=True)
            reading.choices = [Choice(token, score=score) for token, score in picks]
        elif chunk.query:
            known = chunk.end - chunk.drafted
            reading.choices = [Choice(self.pick(tokens[:known]))]
            while chunk.next_query(reading.choices):
                reading.accepted += 1
                reading.choices.append(Choice(self.pick(tokens[: known + reading.accepted])))
        return reading


def fake_engine(*rows, blocks=64, step_tokens=64, max_sequences=8, **cache):
    scheduler = Scheduler(BlockPool(blocks, **cache), step_tokens, max_sequences)
    for row in rows:
        scheduler.add(row)
    return Engine(scheduler, FakeRunner(blocks))
