import pytest

from tests.support.fake_runner import continuation, fake_engine
from tests.support.rows import bulk, drain, greedy, updates
from tokenloom_model.scheduling.tiers import BULK_PATIENCE

# Limits, and rows for which each is the one that binds: (limits, prompt tokens, new tokens).
CROWDS = {
    "sequences": ({"max_sequences": 4}, 3, 40),
    "blocks": ({"blocks": 9, "max_sequences": 64}, 33, 14),
    "step tokens": ({"blocks": 999, "step_tokens": 16, "max_sequences": 64}, 90, 1),
}


@pytest.mark.parametrize("limit", CROWDS)
def test_an_interactive_row_starts_in_the_next_step_however_much_bulk_work_there_is(limit):
    limits, length, new_tokens = CROWDS[limit]
    job = [bulk(greedy([index] * length, new_tokens)) for index in range(40)]
    engine = fake_engine(*job, **limits)
    for _ in range(4):
        engine.step()
    assert (engine.scheduler.has_room, engine.scheduler.has_bulk_room) == (True, False)
    engine.scheduler.add(row := greedy([99] * 5, 3))
    for _ in range(3):
        assert row in [update.row for update in updates(engine.step())]
    drain(engine)
    for each in job:
        assert each.sequences[0].tokens[length:] == continuation(each.prompt.tokens, new_tokens)


@pytest.mark.parametrize("limit", CROWDS)
def test_bulk_rows_finish_under_interactive_work_that_never_lets_up(limit):
    limits, length, new_tokens = CROWDS[limit]
    job = [bulk(greedy([index] * length, new_tokens)) for index in range(3)]
    engine = fake_engine(*job, **limits)
    crowd = []
    for step in range(2000):
        while sum(not row.finished for row in crowd) < 8:
            crowd.append(greedy([100 + len(crowd)] * length, new_tokens))
            engine.scheduler.add(crowd[-1])
        engine.step()
        assert step >= BULK_PATIENCE or not any(row.prompt_reported for row in job)
        if all(row.finished for row in job):
            return
    pytest.fail("the bulk rows starved")


def test_a_long_bulk_prompt_that_is_getting_on_keeps_giving_way():
    engine = fake_engine(bulk(greedy([1] * 900, 1)), step_tokens=8)
    for _ in range(2 * BULK_PATIENCE):
        engine.step()
    engine.scheduler.add(row := greedy([2], 1))
    assert [update.row for update in updates(engine.step())] == [row]
