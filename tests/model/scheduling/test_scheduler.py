import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import LAYOUTS, continuation, fake_engine
from tests.support.rows import answer, beams, bulk, drain, greedy, scored, updates
from tokenloom_model.cache.layout import ONE_GROUP
from tokenloom_model.scheduling.queries import Choice, ChunkOutput
from tokenloom_model.scheduling.rows import Failure, Finish

# Made of long runs, so that prompts often share whole blocks.
prompts = st.lists(
    st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 16])), min_size=1, max_size=4
)
prompts = prompts.map(lambda runs: [token for token, length in runs for _ in range(length)])
makers = st.one_of(
    st.builds(lambda p, n: lambda: greedy(p, n), prompts, st.integers(1, 40)),
    st.builds(lambda p, n: lambda: greedy(p, 40, range(n)), prompts, st.integers(1, 9)),
    st.builds(
        lambda p, n, w: lambda: beams(p, n, w, [3]), prompts, st.integers(1, 30), st.integers(2, 4)
    ),
    st.builds(
        lambda p, at, n: lambda: scored(p, at, n), prompts, st.integers(1, 40), st.integers(0, 20)
    ),
)


def labelled(make, is_bulk, caller, request):
    def make_labelled():
        row = bulk(make()) if is_bulk else make()
        row.caller, row.request = caller, request or row.request
        return row

    return make_labelled


# A row, the step at which it arrives, and the steps until it is cancelled.
requests = st.tuples(
    st.builds(
        labelled, makers, st.booleans(), st.sampled_from([b"a", b"b", b"c"]), st.integers(0, 2)
    ),
    st.integers(0, 30),
    st.none() | st.integers(0, 20),
)


@pytest.mark.parametrize("overlaps", [False, True])
@settings(max_examples=400)
@given(
    st.lists(requests, max_size=10),
    st.integers(0, 8),
    st.integers(1, 90),
    st.integers(4, 12),
    st.sampled_from([None, 0, 2]),
    st.just(ONE_GROUP) | st.sampled_from(LAYOUTS),
)
def test_any_traffic_gives_each_row_its_own_answer(
    overlaps, traffic, spare, step_tokens, sequences, cache, layout
):
    rows = [make() for make, _, _ in traffic]
    sizer = fake_engine(step_tokens=step_tokens, layout=layout).scheduler
    blocks = max(map(sizer.peak_blocks, rows), default=len(layout.groups)) + spare
    engine = fake_engine(
        blocks=blocks,
        step_tokens=step_tokens,
        max_sequences=sequences,
        max_unused=cache,
        layout=layout,
        overlaps=overlaps,
    )
    events, step = [], 0
    while step <= 30 or not engine.idle:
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
            assert answer(events, row) == answer(drain(fake_engine(alone := make())), alone)
    for plan in engine.scheduler.plans:
        assert len(plan) <= sequences
        assert sum(end - start for _, start, end in plan) <= step_tokens
    # Whatever these rows find in the prefix cache is checked as they read it.
    longer = [greedy([*row.sequences[0].tokens, 1], 0) for row in rows if row.width == 1]
    drain(engine, *filter(engine.scheduler.can_run, longer))
    assert engine.scheduler.blocks.available == blocks


def test_a_finished_row_is_answered_and_freed_while_the_rest_go_on():
    short, long = greedy([1] * 20, 1), greedy([2], 5)
    engine = fake_engine(long, short)
    assert [(e.row, e.finish) for e in updates(engine.step())] == [
        (long, None),
        (short, Finish.LENGTH),
    ]
    assert engine.scheduler.blocks.available == 63


def test_a_long_prompt_is_chunked_and_never_stalls_a_running_row():
    running, long = greedy([1], 10), greedy([2] * 40, 1)
    engine = fake_engine(running, step_tokens=16)
    engine.step()
    engine.scheduler.add(long)
    drain(engine)
    assert engine.scheduler.plans[1:4] == [
        [(running, 1, 2), (long, 0, 15)],
        [(running, 2, 3), (long, 15, 30)],
        [(running, 3, 4), (long, 30, 40)],
    ]


def test_when_blocks_run_out_the_newest_row_is_recomputed():
    old, new = greedy([1] * 16, 10), greedy([2] * 10, 10)
    engine = fake_engine(old, new, blocks=2)
    drain(engine)
    assert engine.scheduler.preemptions == 1
    assert engine.scheduler.plans[1] == [(old, 16, 17)]
    assert engine.scheduler.plans[10] == [(new, 0, 11)]


def test_any_end_token_ends_a_row():
    expected = continuation([4], 3)
    events = updates(drain(fake_engine(greedy([4], 9, end_tokens=[99, expected[2]]))))
    assert [event.choices[0].token for event in events] == expected
    assert events[-1].finish is Finish.EOS


def test_broken_logits_fail_only_their_row():
    broken, sound = greedy([1], 3), greedy([2], 3)
    scheduler = fake_engine(broken, sound).scheduler
    events = scheduler.commit(scheduler.plan(), [ChunkOutput(), ChunkOutput([Choice(7)])])
    assert [event.row for event in events if isinstance(event, Failure)] == [broken]
    assert [row for row, _ in scheduler.plan().owners] == [sound]


def test_there_is_no_room_while_rows_wait_beyond_the_next_step():
    assert fake_engine(greedy([1] * 63, 1)).scheduler.has_room
    assert not fake_engine(greedy([1] * 64, 1)).scheduler.has_room
    assert not fake_engine(greedy([1], 1), max_sequences=1).scheduler.has_room
    assert not fake_engine(greedy([1], 1), blocks=1).scheduler.has_room
    engine = fake_engine(greedy([1] * 200, 1))
    engine.step()
    assert not engine.scheduler.has_room  # The rest of that prompt fills the next steps.
