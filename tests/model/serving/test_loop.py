import pytest

from tests.support.fake_runner import fake_engine
from tests.support.rows import bulk, greedy, updates
from tokenloom.runtime.errors import FatalError
from tokenloom_model.serving import loop as loop_module
from tokenloom_model.serving.loop import EngineLoop


class StopError(Exception):
    pass


@pytest.fixture
def engine():
    return fake_engine(blocks=8, step_tokens=32)


def run(loop, *actions):
    """Does each action after one step, and returns the rows that each step had events for."""
    steps = []

    def publish(events):
        steps.append([event.row for event in updates(events)])
        (
            actions[len(steps) - 1]
            if len(steps) <= len(actions)
            else lambda: loop.fail(StopError())
        )()

    with pytest.raises(StopError):
        loop.run(publish)
    return steps


def test_a_cancelled_row_is_gone_from_the_very_next_step(engine):
    loop, kept, cancelled = EngineLoop(engine), greedy([1], 9), greedy([2], 9)
    loop.add([kept, cancelled])
    assert run(loop, lambda: loop.remove([cancelled])) == [[kept, cancelled], [kept]]
    assert engine.scheduler.blocks.available == 7


def test_a_cancel_that_comes_with_its_row_is_not_lost(engine):
    loop, row = EngineLoop(engine), greedy([1], 9)
    loop.add([row])
    loop.remove([row])
    assert run(loop) == [[]]
    assert engine.scheduler.idle


def test_an_idle_engine_still_beats(engine, monkeypatch):
    monkeypatch.setattr(loop_module, "HEARTBEAT_SECONDS", 0.001)
    assert run(EngineLoop(engine), lambda: None) == [[], []]


def test_rows_not_yet_seen_by_the_engine_count_against_its_room(engine):
    loop = EngineLoop(engine)
    assert loop.has_room
    loop.add([greedy([1] * 32, 1)])
    assert not loop.has_room


def test_a_steps_tokens_are_sent_while_a_device_runs_the_next():
    engine, row = fake_engine(overlaps=True), greedy([1], 3)
    loop, log = EngineLoop(engine), engine.runner.log
    loop.add([row])
    assert run(loop, *[lambda: log.append("send")] * 4) == [[], [row], [row], [row], []]
    assert " ".join(log) == "start send start wait send start wait send wait send"


@pytest.mark.parametrize(
    ("message", "raised", "words"),
    [
        ("CUDA error: an illegal memory access\nAdvice.", FatalError, "GPU failed.*memory access$"),
        ("Triton Error [CUDA]: unspecified launch failure", FatalError, "GPU failed.*launch"),
        ("CUDA out of memory. Tried to allocate 2 GiB", FatalError, "lower --memory-fraction"),
        ("shapes do not match", RuntimeError, "shapes"),
    ],
)
def test_a_cuda_error_ends_the_loop_with_one_clear_line(engine, message, raised, words):
    def fail(plan):
        raise RuntimeError(message)

    engine.runner.run = fail
    loop = EngineLoop(engine)
    loop.add([greedy([1], 3)])
    with pytest.raises(raised, match=words):
        loop.run(lambda events: None)


def test_bulk_rows_take_none_of_the_room_for_interactive_ones(engine):
    loop, rooms = EngineLoop(engine), []

    def look():
        rooms.append((loop.has_room, loop.has_bulk_room))

    loop.add([bulk(greedy([1] * 100, 1))])
    look()
    run(loop, look)
    assert rooms == [(True, False)] * 2
