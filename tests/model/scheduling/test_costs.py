import math
import random

import pytest

from tests.support.rows import greedy, scored
from tokenloom_model.scheduling.costs import Load, Sparsity, StepCost
from tokenloom_model.scheduling.plan import Chunk

LOADS = [Load(1, 0, 50), Load(6, 0, 900, 4500), Load(32, 0, 3000), Load(4, 200, 700, 80_000)]


def truth(load):
    return math.hypot(17, 1.5 * load.read + load.unread) + 0.002 * load.keys + 0.0003 * load.pairs


def test_a_load_counts_what_is_computed_read_and_attended_to():
    def chunk(row, start, end, **more):
        sequence = row.sequences[0]
        sequence.computed = start
        return Chunk.of(row, sequence, end, row.query(sequence) if more else None)._replace(**more)

    chunks = [
        chunk(greedy([1] * 40, 9), 10, 30),
        chunk(greedy([1] * 40, 9), 36, 40, drafted=3),
        chunk(scored([1] * 40), 0, 5),
    ]
    assert Load.of(chunks) == Load(4 + 5, 20, 30 + 40 + 5, 19 * 30 + 3 * 40 + 4 * 5)


@pytest.mark.parametrize(("weights", "token"), [(50, 0.7), (8, 4)])
def test_a_poor_start_is_corrected_in_spite_of_steps_that_were_held_up(weights, token):
    cost, chance = StepCost(weights, token, 1e-4), random.Random(0)
    for _ in range(800):
        load = chance.choice(LOADS)
        noise = 30 if chance.random() < 0.05 else chance.uniform(0.9, 1.1)
        cost.learn(load, truth(load) * noise)
    assert [cost.seconds(load) for load in LOADS] == pytest.approx(list(map(truth, LOADS)), rel=0.1)


def test_a_step_of_experts_fetches_each_that_it_uses_once():
    sparsity, chance = Sparsity(in_experts=0.4, chance=8 / 256), random.Random(0)
    for tokens in (1, 2, 8, 64, 500):
        used = [
            len({e for _ in range(tokens) for e in chance.sample(range(256), 8)}) for _ in range(50)
        ]
        assert 1 + sparsity.further_experts(tokens) == pytest.approx(sum(used) / 50 / 8, rel=0.02)


def test_the_price_of_experts_is_learnt():
    def with_experts(load):
        weights = 17 + 9 * sparsity.further_experts(load.read + load.unread)
        return math.hypot(weights, 1.5 * load.read + load.unread)

    sparsity, chance = Sparsity(in_experts=0.2, chance=8 / 256), random.Random(0)
    cost, loads = StepCost(20, 1, 0, sparsity), [Load(1), Load(3), Load(8), Load(1, 255)]
    for load in chance.choices(loads, k=800):
        cost.learn(load, with_experts(load))
    assert list(map(cost.seconds, loads)) == pytest.approx(list(map(with_experts, loads)), rel=0.1)
