"""A runner that stores token ids where a model would store keys, so any wrong block shows."""

from tokenloom_model.scheduling.blocks import BLOCK_SIZE
from tokenloom_model.scheduling.rows import Reading


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class FakeRunner:
    def __init__(self, blocks):
        self.cache = [[None] * BLOCK_SIZE for _ in range(blocks)]
        self.plans = []

    def run(self, plan):
        self.plans.append([(chunk.row, chunk.start, chunk.end) for chunk in plan.chunks])
        for chunk in plan.chunks:
            for position in range(chunk.start, chunk.end):
                block = self.cache[chunk.sequence.blocks[position // BLOCK_SIZE]]
                block[position % BLOCK_SIZE] = chunk.sequence.tokens[position]
        return [self._read(chunk) for chunk in plan.chunks]

    def _read(self, chunk):
        stored = [token for block in chunk.sequence.blocks for token in self.cache[block]]
        assert stored[: chunk.end] == chunk.sequence.tokens[: chunk.end]
        return Reading(next_token(stored[: chunk.end])) if chunk.catches_up else None
