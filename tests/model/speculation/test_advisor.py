"""What is drafted, and what that gains, on a simulated machine."""

import pytest

from tests.support.rows import greedy
from tests.support.simulation import Cacheless, Machine, draft_seconds, looping, mistaken, novel
from tokenloom_model.speculation import advisor

SMALL = (512, 1024)


def rows(count, new_tokens=64, first=0):
    return [
        greedy(list(range(n * 99, n * 99 + 8)), new_tokens) for n in range(first, first + count)
    ]


def run(count, pick, wrong=None, cache=None, new_tokens=64):
    """Returns the machine, and its speed against one that does not speculate."""
    machine, plain = Machine(), Machine()
    drafter = None if wrong is None else Cacheless(mistaken(pick, wrong))
    engine = machine.engine(Cacheless(pick), drafter, cache)
    slow = plain.seconds_for(
        plain.engine(Cacheless(pick), speculate=False), *rows(count, new_tokens)
    )
    return machine, slow / machine.seconds_for(engine, *rows(count, new_tokens))


@pytest.mark.parametrize("cache", [None, SMALL])
def test_a_good_drafter_speeds_up_one_row(cache):
    assert run(1, novel, 0.05, cache, 200)[1] > 1.7


def test_lookup_is_preferred_where_it_is_as_good():
    machine, speed = run(1, looping, 0.05, new_tokens=300)
    assert speed > 5
    assert len(machine.drafter.sizes) < 30


@pytest.mark.parametrize("cache", [None, SMALL])
def test_a_crowd_gets_no_drafts_from_a_model(cache):
    machine, speed = run(48, novel, 0.05, cache, 40)
    assert not machine.drafter.sizes
    assert speed == pytest.approx(1)


@pytest.mark.parametrize("count", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize(("pick", "wrong"), [(novel, 0.05), (novel, 0.5), (novel, 1), (looping, 1)])
def test_no_load_or_drafter_makes_it_much_slower(count, pick, wrong):
    assert run(count, pick, wrong, new_tokens=max(64, 600 // count))[1] > 0.94


@pytest.mark.parametrize("cache", [None, SMALL])
def test_a_drafter_is_given_up_while_it_is_wrong_and_taken_up_again(cache):
    machine, drafter = Machine(), Cacheless(mistaken(novel, 1))
    engine = machine.engine(Cacheless(novel), drafter, cache)

    def rates(first):
        return [100 / machine.seconds_for(engine, row) for row in rows(12, 100, first)]

    plain = 1 / 0.017
    assert sum(rates(0)[2:]) / 10 > 0.95 * plain
    drafter.pick = novel
    assert rates(20)[-1] > 1.7 * plain


def test_a_drafter_that_was_timed_too_slow_is_tried_again():
    machine = Machine()
    seconds = (lambda tokens: 0.017 + 0.0002 * tokens, lambda tokens: 0.022)
    engine = machine.engine(Cacheless(novel), Cacheless(novel), seconds=seconds)
    machine.drafter.seconds = draft_seconds
    seconds = [machine.seconds_for(engine, row) for row in rows(8, 100)]
    assert seconds[-1] < 0.5 * seconds[0]


def test_a_draft_model_catches_up_on_a_long_prompt_a_little_at_a_time():
    machine = Machine()
    engine = machine.engine(Cacheless(novel), Cacheless(novel), SMALL)
    machine.seconds_for(engine, greedy(list(range(300)), 400))
    assert engine.speculator.counts.accepted > 250
    assert max(machine.drafter.sizes) < 40


def test_a_draft_model_does_not_read_a_long_prompt_for_a_short_answer():
    machine = Machine()
    engine = machine.engine(Cacheless(novel), Cacheless(novel), SMALL)
    machine.seconds_for(engine, greedy(list(range(900)), 20))
    assert not machine.drafter.sizes


def test_a_crowd_with_nothing_to_draft_is_seldom_weighed(monkeypatch):
    weighed, choose = [], advisor.choose
    monkeypatch.setattr(advisor, "choose", lambda *given: weighed.append(1) or choose(*given))
    run(32, novel, new_tokens=80)
    assert 8 <= len(weighed) <= 20
    weighed.clear()
    run(1, novel, new_tokens=80)
    assert len(weighed) >= 75
