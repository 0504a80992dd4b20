"""What a full worker asks for is what its scheduler then starts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import fake_engine
from tests.support.rows import beams, greedy, sent_by
from tokenloom_model.scheduling.openings import CallerOpenings, openings


def rows(caller, count, together=False):
    return sent_by(caller, *(greedy([1], 99) for _ in range(count)), together=together)


def test_a_worker_full_of_one_callers_single_requests_opens_only_to_other_callers():
    found = openings(rows("a", 128), (), 128)
    assert (found.new_caller, found.callers) == (64, {b"a": CallerOpenings(0)})


def test_a_worker_full_of_small_requests_takes_no_more_of_them():
    small = [row for _ in range(32) for row in rows("a", 4, together=True)]
    assert openings(small, (), 128).callers == {b"a": CallerOpenings(0)}


def test_a_large_request_makes_way_for_its_callers_others_but_gets_no_more_itself():
    large = rows("a", 128, together=True)
    assert openings(large, (), 128).callers[b"a"] == CallerOpenings(0, 64, {large[0].request: 0})
    assert openings(sent_by("a", beams([1], 9, 128)), (), 128).callers[b"a"].new_request == 64


def test_a_caller_gets_no_more_until_its_rows_have_started():
    held = [*rows("a", 128), *rows("b", 4)]
    assert openings(held, (), 128).callers[b"b"].places == 60
    assert openings(held, held[-1:], 128).callers[b"b"].places == 0


def test_with_as_many_callers_as_places_the_next_one_waits_in_line():
    assert openings([row for n in range(8) for row in rows(str(n), 1)], (), 8).new_caller == 0


@settings(max_examples=100)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(2, 24), st.integers(0, 6))
def test_every_row_that_is_asked_for_runs_in_the_next_step(holdings, places, asker):
    held = [row for caller, count in enumerate(holdings) for row in rows(str(caller), count)]
    engine = fake_engine(*held, blocks=999, max_sequences=places)
    engine.step()
    found = openings(held, engine.scheduler.waiting, places)
    own = found.callers.get(str(asker).encode())
    for row in (sent := rows(str(asker), own.places if own else found.new_caller)):
        engine.scheduler.add(row)
    engine.step()
    assert set(sent) <= {row for row, _, _ in engine.scheduler.plans[-1]}
