"""Drafts of every quality on the fake runner, which checks each key that a step reads."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import LAYOUTS, FakeRunner, continuation, fake_engine, next_token
from tests.support.overlapping import Overlapping
from tests.support.rows import answer, beams, bulk, drain, greedy, scored, updates
from tests.support.simulation import Int8Copy, Machine, mistaken
from tokenloom_model.cache.layout import ONE_GROUP
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.scheduling.rows import Finish, Prefilled

FREE_DRAFTS = (lambda tokens: 1.0, lambda tokens: 1e-4)  # So that even poor ones are made.


def stammering(tokens):
    """Mostly repeats itself, so that lookup's drafts are often right and often half right."""
    chance = hash(tuple(tokens))
    return tokens[-3] if len(tokens) > 3 and chance % 8 else chance % 5


def drafting(
    source,
    wrong=0.0,
    pick=next_token,
    blocks=64,
    cache=None,
    small=(64, 999),
    layout=ONE_GROUP,
    overlaps=False,
    **limits,
):
    exact, guess = FakeRunner(blocks, pick, layout), mistaken(pick, wrong)
    drafter = {
        "lookup": (),
        "own copy": (Int8Copy(exact, guess),),
        "draft model": (FakeRunner(small[0], guess, layout), small),
    }[source]
    pool = BlockPool(blocks, max_unused=cache)
    return exact, Machine().engine(
        Overlapping(exact) if overlaps else exact,
        *drafter,
        pool=pool,
        seconds=FREE_DRAFTS,
        layout=layout,
        **limits,
    )


def plain_answer(row, pick):
    engine = Machine().engine(FakeRunner(64, pick), speculate=False, pool=BlockPool(64))
    return answer(drain(engine, row), row)


runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 16])), min_size=1, max_size=3)
prompts = runs.map(lambda runs: [token for token, length in runs for _ in range(length)])
ends = st.sampled_from([(), (), (4,)])
makers = st.one_of(
    *[st.builds(lambda *a: lambda: greedy(*a), prompts, st.integers(1, 50), ends)] * 2,
    st.builds(lambda p, n: lambda: bulk(greedy(p, n)), prompts, st.integers(1, 50)),
    st.builds(lambda p, n: lambda: beams(p, n, 2, [3]), prompts, st.integers(1, 20)),
    st.builds(lambda p, n: lambda: scored(p, 1, n), prompts, st.integers(0, 20)),
)


@pytest.mark.parametrize("overlaps", [False, True])
@settings(max_examples=350)
@given(
    layout=st.just(ONE_GROUP) | st.sampled_from(LAYOUTS),
    traffic=st.lists(
        st.tuples(makers, st.integers(0, 12), st.none() | st.integers(0, 8)), min_size=1, max_size=7
    ),
    source=st.sampled_from(["lookup", "own copy", "draft model"]),
    wrong=st.sampled_from([0, 0.2, 0.5, 1]),
    spare=st.integers(0, 8),
    step_tokens=st.integers(1, 90),
    cache=st.sampled_from([None, 0, 2]),
    small=st.tuples(st.integers(1, 12), st.integers(1, 120)),
)
def test_any_drafts_leave_each_row_its_own_answer(
    overlaps, layout, traffic, source, wrong, spare, step_tokens, cache, small
):
    rows = [make() for make, _, _ in traffic]
    sizer = fake_engine(step_tokens=step_tokens, layout=layout).scheduler
    blocks = max(map(sizer.peak_blocks, rows)) + spare
    exact, engine = drafting(
        source, wrong, stammering, blocks, cache, small, layout, overlaps, step_tokens=step_tokens
    )
    events, step = [], 0
    while step <= 12 or not engine.idle:
        for row, (_, arrival, patience) in zip(rows, traffic, strict=True):
            if step == arrival:
                engine.scheduler.add(row)
            if patience is not None and step == arrival + patience:
                engine.scheduler.remove(row)
        events += engine.step()
        step += 1
        assert step < 20_000

    for row, (make, _, patience) in zip(rows, traffic, strict=True):
        assert row.finished or patience is not None
        if row.finished:
            assert answer(events, row) == plain_answer(make(), stammering)
    # Whatever these rows find in the prefix cache is checked as they read it.
    drain(engine, *(greedy(r.sequences[0].tokens, 0) for r in rows if r.width == 1))
    assert all(sum(c.end - c.start for c in step.chunks) <= step_tokens for step in exact.steps)
    assert engine.scheduler.blocks.available == blocks


def test_a_steps_accepted_tokens_are_one_update():
    _, engine = drafting("own copy")
    events = updates(drain(engine, greedy([1], 20)))
    assert [(e.position, len(e.choices)) for e in events] == [(0, 1), (1, 9), (10, 9), (19, 1)]
    assert [c.token for e in events for c in e.choices] == continuation([1], 20)
    counts = engine.speculator.counts
    assert (counts.drafts, counts.tokens, counts.accepted) == (2, 16, 16)


def test_nothing_follows_an_end_token_inside_a_draft():
    expected = continuation([4], 4)
    last = updates(drain(drafting("own copy")[1], greedy([4], 30, expected[-1:])))[-1]
    assert ([choice.token for choice in last.choices], last.finish) == (expected[1:], Finish.EOS)


def test_blocks_filled_by_accepted_drafts_join_the_prefix_cache():
    _, engine = drafting("own copy")
    drain(engine, first := greedy([1], 3 * BLOCK_SIZE))
    events = drain(engine, greedy(first.sequences[0].tokens, 1))
    assert [e.cached_tokens for e in events if isinstance(e, Prefilled)] == [3 * BLOCK_SIZE]


def test_a_draft_stops_at_the_blocks_that_are_left():
    old, new = greedy([1] * 12, 20), greedy([2], 14)
    exact, engine = drafting("own copy", wrong=1, blocks=2)
    engine.scheduler.add(old)
    engine.scheduler.add(new)
    for _ in range(5):
        engine.step()
    assert [(c.tokens[0], c.start, c.end) for step in exact.steps[1:] for c in step.chunks[:1]] == [
        (1, n, BLOCK_SIZE) for n in range(12, 16)
    ]
    assert engine.scheduler.preemptions == 0


def test_a_draft_model_stops_at_the_end_of_its_own_context():
    exact, small = FakeRunner(64), FakeRunner(64)
    engine = Machine().engine(exact, small, (64, 25), seconds=FREE_DRAFTS)
    drain(engine, row := greedy([1] * 10, 40))
    assert max(chunk.end for step in small.steps for chunk in step.chunks) == 25
    assert row.sequences[0].tokens[10:] == continuation([1] * 10, 40)


def test_a_draft_model_reads_each_accepted_token_once_and_frees_rows_that_are_gone():
    exact, small = FakeRunner(64), FakeRunner(4)
    engine = Machine().engine(exact, small, (4, 999), seconds=FREE_DRAFTS)
    for start in range(3):
        small.steps.clear()
        drain(engine, greedy([start] * 20, 40))
        assert 50 < small.computed < 60
