from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_runner import FakeRunner, continuation
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.engine import Engine
from tokenloom_model.scheduling.blocks import BlockPool
from tokenloom_model.scheduling.rows import Failure, Finish, Reading
from tokenloom_model.scheduling.scheduler import Scheduler


def engine_with(*rows, blocks=64, step_tokens=64, max_sequences=8):
    engine = Engine(Scheduler(BlockPool(blocks), step_tokens, max_sequences), FakeRunner(blocks))
    for row in rows:
        engine.scheduler.add(row)
    return engine


def drain(engine):
    events = []
    while not engine.scheduler.idle:
        events += engine.step()
    return events


requests = st.tuples(
    st.integers(1, 70).flatmap(lambda n: st.lists(st.integers(0, 1), min_size=n, max_size=n)),
    st.integers(1, 40),  # New tokens.
    st.integers(0, 30),  # The step at which it arrives.
    st.none() | st.integers(0, 20),  # Steps until it is cancelled.
)


@given(st.lists(requests, max_size=12), st.integers(7, 30), st.integers(1, 90), st.integers(1, 8))
def test_any_traffic_gives_each_row_its_own_answer(traffic, blocks, step_tokens, max_sequences):
    engine = engine_with(blocks=blocks, step_tokens=step_tokens, max_sequences=max_sequences)
    rows = [SingleRow(prompt, count) for prompt, count, _, _ in traffic]
    answers = defaultdict(list)
    step = 0
    while step <= 30 or not engine.scheduler.idle:
        for row, (_, _, arrival, patience) in zip(rows, traffic, strict=True):
            if step == arrival:
                engine.scheduler.add(row)
            if patience is not None and step == arrival + patience:
                engine.scheduler.remove(row)
        for update in engine.step():
            assert update.position == len(answers[update.row])
            answers[update.row] += update.tokens
        step += 1
        assert step < 10_000

    for row, (prompt, count, _, patience) in zip(rows, traffic, strict=True):
        expected = count if patience is None else len(answers[row])
        assert answers[row] == continuation(prompt, expected)
    for plan in engine.runner.plans:
        assert len(plan) <= max_sequences
        assert sum(end - start for _, start, end in plan) <= step_tokens
    assert engine.scheduler.blocks.available == blocks


def test_a_finished_row_is_answered_and_freed_while_the_rest_go_on():
    short, long = SingleRow([1] * 20, 1), SingleRow([2], 5)
    engine = engine_with(long, short)
    assert [(e.row, e.finish) for e in engine.step()] == [(long, None), (short, Finish.LENGTH)]
    assert engine.scheduler.blocks.available == 63


def test_a_long_prompt_is_chunked_and_never_stalls_a_running_row():
    running, long = SingleRow([1], 10), SingleRow([2] * 40, 1)
    engine = engine_with(running, step_tokens=16)
    engine.step()
    engine.scheduler.add(long)
    drain(engine)
    assert engine.runner.plans[1:4] == [
        [(running, 1, 2), (long, 0, 15)],
        [(running, 2, 3), (long, 15, 30)],
        [(running, 3, 4), (long, 30, 40)],
    ]


def test_when_blocks_run_out_the_newest_row_is_recomputed():
    old, new = SingleRow([1] * 16, 10), SingleRow([2] * 10, 10)
    engine = engine_with(old, new, blocks=2)
    drain(engine)
    assert engine.scheduler.preemptions == 1
    assert engine.runner.plans[1] == [(old, 16, 17)]
    assert engine.runner.plans[10] == [(new, 0, 11)]


def test_any_end_token_ends_a_row():
    expected = continuation([4], 3)
    events = drain(engine_with(SingleRow([4], 9, end_tokens=[99, expected[2]])))
    assert [event.tokens[0] for event in events] == expected
    assert events[-1].finish is Finish.EOS


def test_broken_logits_fail_only_their_row():
    broken, sound = SingleRow([1], 3), SingleRow([2], 3)
    scheduler = engine_with(broken, sound).scheduler
    events = scheduler.commit(scheduler.plan(), [Reading(None), Reading(7)])
    assert isinstance(events[0], Failure)
    assert [chunk.row for chunk in scheduler.plan().chunks] == [sound]


def test_there_is_no_room_while_rows_wait_beyond_the_next_step():
    assert engine_with(SingleRow([1] * 63, 1)).scheduler.has_room
    assert not engine_with(SingleRow([1] * 64, 1)).scheduler.has_room
    assert not engine_with(SingleRow([1], 1), max_sequences=1).scheduler.has_room
    assert not engine_with(SingleRow([1], 1), blocks=1).scheduler.has_room
