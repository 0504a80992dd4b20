"""How prompts share steps with rows that stream, on a simulated machine."""

import pytest

from tests.support.rows import bulk, greedy, updates
from tests.support.simulation import Cacheless, Machine, exact_seconds, novel
from tokenloom_model.scheduling.pacing import LEAST_PROMPT_TOKENS


def short(count, new_tokens=64, first=0):
    return [greedy([n] * 32, new_tokens) for n in range(first, first + count)]


def streaming(rows, **options):
    machine = Machine()
    engine = machine.engine(Cacheless(novel), speculate=False, **options)
    for row in rows:
        engine.scheduler.add(row)
    for _ in range(20):
        engine.step()
    machine.exact.sizes.clear()
    return machine, engine


def read(engine, prompt):
    """Returns the rows that got a token in each step."""
    engine.scheduler.add(prompt)
    steps = []
    while not prompt.finished:
        steps.append({update.row for update in updates(engine.step())})
    return steps


@pytest.mark.parametrize("kind", [lambda row: row, bulk])
@pytest.mark.parametrize("streams", [1, 16, 40])
def test_a_long_prompt_makes_a_step_about_three_times_as_long(streams, kind):
    machine, engine = streaming(rows := short(streams, 200))
    assert all(step >= set(rows) for step in read(engine, kind(greedy([7] * 900, 1))))
    slowdowns = [exact_seconds(size) / exact_seconds(streams) for size in machine.exact.sizes[:-1]]
    assert 2.5 < min(slowdowns) <= max(slowdowns) < 4


@pytest.mark.parametrize("rows", [[], list(map(bulk, short(2)))], ids=["alone", "bulk"])
def test_there_is_no_limit_when_no_interactive_row_streams(rows):
    machine, engine = streaming(rows)
    read(engine, greedy([7] * 900, 1))
    assert machine.exact.sizes[:3] == [256] * 3


def test_a_stream_that_was_taken_over_is_recomputed_in_full_steps():
    machine, engine = streaming(short(8, 200))
    (retry := greedy([7] * 900, 2)).sequences[0].tokens.append(7)
    read(engine, retry)
    assert machine.exact.sizes[:3] == [256] * 3


def test_a_prompt_gets_on_however_dear_its_tokens_are():
    machine, engine = streaming(short(1), seconds=(lambda tokens: 0.01 * tokens, None))
    read(engine, greedy([7] * 64, 1))
    assert machine.exact.sizes == [1 + LEAST_PROMPT_TOKENS] * 4


def test_an_interactive_row_starts_at_once_beside_long_bulk_prompts():
    _, engine = streaming([*short(2), *(bulk(greedy([n] * 900, 1)) for n in range(9))])
    assert len(read(engine, greedy([99] * 20, 1))) == 1


@pytest.mark.parametrize("count", [8, 64])
def test_a_burst_of_short_prompts_loses_no_throughput(count):
    def seconds(paced):
        machine = Machine()
        engine = machine.engine(Cacheless(novel), speculate=False, paced=paced)
        first, *rest = short(count)
        engine.scheduler.add(first)
        engine.step()
        return machine.seconds_for(engine, *rest)

    assert seconds(True) < 1.01 * seconds(False)
