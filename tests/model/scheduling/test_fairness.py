"""Callers share a worker's places, step budget and blocks, and lose little work by doing so."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import continuation, fake_engine
from tests.support.rows import answer, beams, bulk, drain, greedy, scored, sent_by, updates
from tests.support.simulation import Cacheless, Machine, novel
from tokenloom_model.cache.pool import BlockPool

LIMITS = {"blocks": 600, "step_tokens": 64, "max_sequences": 16}


def singles(count, length, new_tokens):
    return [greedy([100 + index] * length, new_tokens) for index in range(count)]


# Each way to fill a worker: the limits that differ, and the rows.
FLOODS = {
    "samples": ({}, lambda: [greedy([7] * 20, 60) for _ in range(16)]),
    "far more samples than places": ({}, lambda: [greedy([7] * 20, 30) for _ in range(70)]),
    "rows that decode the whole budget": ({"step_tokens": 16}, lambda: singles(16, 1, 60)),
    "long prompts": ({}, lambda: singles(6, 600, 2)),
    "windows to score": ({}, lambda: [scored([index] * 300) for index in range(8)]),
    "a full cache": ({"blocks": 16}, lambda: singles(8, 49, 40)),
    "a full cache that keeps nothing": (
        {"blocks": 16, "max_unused": 0},
        lambda: singles(8, 49, 40),
    ),
}


def steps_to_finish(engine, row, events):
    engine.scheduler.add(row)
    for step in range(1, 1000):
        events += engine.step()
        if row.finished:
            return step
    return None


def flooded(rows, **limits):
    engine = fake_engine(*rows, **LIMITS | limits)
    events = [event for _ in range(12) for event in engine.step()]
    assert not engine.scheduler.has_room or rows[0].bulk
    return engine, events


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize(
    ("newcomer", "together", "is_bulk"),
    [("b", False, False), ("b", True, False), ("a", True, False), ("b", True, True)],
    ids=["many requests", "one request", "the same caller", "both bulk"],
)
def test_a_small_request_starts_at_once_and_no_answer_changes(flood, newcomer, together, is_bulk):
    limits, make = FLOODS[flood]
    rows, (small,) = sent_by("a", *make(), together=together), sent_by(newcomer, greedy([9] * 7, 3))
    for row in [*rows, small] if is_bulk else []:
        bulk(row)
    engine, events = flooded(rows, **limits)
    assert steps_to_finish(engine, small, events) == 3
    events += drain(engine)
    assert small.sequences[0].tokens[7:] == continuation([9] * 7, 3)
    alone = drain(fake_engine(*(again := make()), **LIMITS))
    assert [answer(events, row) for row in rows] == [answer(alone, row) for row in again]


@pytest.mark.parametrize("newcomer", ["b", "a"])
def test_a_search_as_wide_as_the_worker_shares_its_places_and_goes_on(newcomer):
    (wide,) = sent_by("a", beams([7] * 5, 40, 8))
    engine, events = flooded([wide], max_sequences=8)
    before = len(wide.sequences[0].tokens)
    assert steps_to_finish(engine, *sent_by(newcomer, greedy([9], 10)), events) == 10
    assert len(wide.sequences[0].tokens) == before + 5
    events += drain(engine)
    assert engine.runner.computed == 5 + 39 * 8 + 10
    assert answer(events, wide) == answer(drain(fake_engine(alone := beams([7] * 5, 40, 8))), alone)


def test_one_callers_single_requests_are_first_come_first_served():
    rows = sent_by("a", *singles(40, 30, 20))
    engine = fake_engine(*rows, **LIMITS)
    assert [update.row for update in updates(drain(engine)) if update.finish] == rows
    assert engine.runner.computed == 40 * (30 + 19)


def test_so_are_its_requests_of_a_few_samples():
    requests = [sent_by("a", *singles(3, 2, 20), together=True) for _ in range(12)]
    engine = fake_engine(*(rows := [row for request in requests for row in request]), **LIMITS)
    assert [update.row for update in updates(drain(engine)) if update.finish] == rows


def test_a_row_that_yields_its_place_keeps_its_blocks():
    rows = sent_by("a", *singles(16, 20, 60))
    engine, _ = flooded(rows, max_unused=0)
    for row in sent_by("b", *(greedy([index], 20) for index in range(16))):
        engine.scheduler.add(row)
    engine.step()
    assert Counter(row.caller for row, _, _ in engine.scheduler.plans[-1]) == {b"a": 8, b"b": 8}
    assert engine.scheduler.counts == (16, 16)
    drain(engine)
    assert (engine.runner.computed, engine.scheduler.preemptions) == (16 * 79 + 16 * 20, 0)


def test_callers_take_turns_at_a_single_place():
    rows = [*sent_by("a", *singles(3, 2, 4)), *sent_by("b", *singles(3, 2, 4))]
    ends = [u.row.caller for u in updates(drain(fake_engine(*rows, max_sequences=1))) if u.finish]
    assert ends == [b"a", b"b"] * 3


def test_a_prompt_that_needs_nearly_all_the_cache_neither_blocks_small_rows_nor_starves():
    engine = fake_engine(*sent_by("c", greedy([3] * 70, 24)), blocks=16, max_sequences=16)
    engine.step()
    engine.scheduler.add(*sent_by("a", huge := greedy([1] * 230, 2)))
    assert steps_to_finish(engine, *sent_by("b", greedy([2], 1)), []) == 1
    for step in range(40):
        engine.scheduler.add(*sent_by(f"passer {step}", greedy([2], 9)))
        engine.step()
    assert huge.finished


def test_requests_that_read_one_prompt_by_turns_compute_it_once():
    rows = [
        sent_by("a", *(greedy([7] * 640 + [n], 1) for _ in "12"), together=True) for n in range(6)
    ]
    engine = fake_engine(*(row for request in rows for row in request), **LIMITS)
    drain(engine)
    assert engine.runner.computed == 640 + 12


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=5),
    st.integers(5, 24),
)
def test_no_caller_that_wants_more_has_two_places_fewer_than_another(demands, places):
    engine = fake_engine(blocks=600, max_sequences=places)
    for caller, (wanted, together) in enumerate(demands):
        for row in sent_by(str(caller), *singles(wanted, 2, 50), together=together):
            engine.scheduler.add(row)
        engine.step()
    engine.step()
    held = Counter(int(row.caller) for row, _, _ in engine.scheduler.plans[-1])
    assert held.total() == min(places, sum(wanted for wanted, _ in demands))
    for caller, (wanted, _) in enumerate(demands):
        assert held[caller] == wanted or held[caller] >= max(held.values()) - 1


@pytest.mark.parametrize("delay", [0, 5])
def test_two_requests_whose_prompts_do_not_fit_together_do_not_evict_each_other_by_turns(delay):
    a, b = (
        sent_by(c, *(greedy([ord(c)] * 500, 50) for _ in range(6)), together=True) for c in "ab"
    )
    engine = fake_engine(*a, blocks=64, step_tokens=256, max_sequences=32, max_unused=0)
    for _ in range(delay):
        engine.step()
    drain(engine, *b)
    assert len(engine.scheduler.plans) < 2 * 80
    assert engine.runner.computed < 3.2 * 500 + 12 * 54


# The blocks, and the ranges of the lengths of prompts and of answers.
LOADS = {
    "places": (4000, (8, 40), (100, 300)),
    "step budget": (4000, (300, 900), (2, 20)),
    "blocks, growing": (200, (8, 40), (100, 300)),
    "blocks, long prompts": (200, (200, 500), (20, 100)),
}


@pytest.mark.parametrize("max_unused", [None, 0])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("load", LOADS)
def test_two_heavy_callers_get_nine_tenths_of_the_throughput_of_one(load, together, max_unused):
    blocks, prompts, answers = LOADS[load]

    def cost(second):
        """Seconds, and tokens computed. The second half of the rows finds the worker full."""
        chance, machine = random.Random(1), Machine()
        rows = [greedy([n] * chance.randint(*prompts), chance.randint(*answers)) for n in range(96)]
        pool = BlockPool(blocks, max_unused=max_unused)
        engine = machine.engine(Cacheless(novel), speculate=False, pool=pool, max_sequences=32)
        start = machine.time
        for row in sent_by("a", *rows[:48], together=together):
            engine.scheduler.add(row)
        for _ in range(60):
            engine.step()
        late = sent_by(second, *rows[48:], together=together)
        for row in late if together and second == "a" else []:
            row.request = rows[0].request
        machine.seconds_for(engine, *late)
        return machine.time - start, sum(machine.exact.sizes)

    for one, two in zip(cost("a"), cost("b"), strict=True):
        assert one / two >= 0.9
