"""A stalled worker's rows are started on another too, and the first token wins."""

import pytest

from tests.support.dispatching import FULL, Gateway
from tokenloom.v1.worker_pb2 import Room
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job


async def running(gateway, name="a", **options):
    await gateway.start(mine := gateway.send([1], **options), anyone=name)
    gateway.say(name, mine.id, 0, [7])
    return mine


def stall(gateway, names="a"):
    for name in names:
        gateway.note_silence(gateway.workers[name])
    gateway.hedge("f")


async def hedged(**options):
    gateway = Gateway("ab")
    mine = await running(gateway, **options)
    stall(gateway)
    assert await gateway.start(mine.twin) == ["b"]
    return gateway, mine, mine.id, mine.twin.id


def held(gateway):
    return {name: list(worker.claims) for name, worker in gateway.workers.items()}


async def test_if_the_twin_is_first_the_row_has_moved_and_late_tokens_are_ignored():
    gateway, mine, old, new = await hedged()
    assert mine.twin.row.generated == [7]
    gateway.say("b", new, 1, [8])
    assert gateway.workers["a"].take_cancels() == {old}
    gateway.say("a", old, 1, [66])
    gateway.leave(gateway.workers["a"])
    gateway.say("b", new, 2, [9], last=True)
    assert (mine.take_outputs()[0].token_ids, mine.complete) == ([7, 8, 9], True)
    assert (held(gateway), gateway._attempts) == ({"a": [], "b": []}, {})


async def test_if_the_worker_wakes_first_the_twin_is_cancelled():
    gateway, mine, old, new = await hedged()
    gateway.say("a", old, 1, [8])
    gateway.say("b", new, 1, [66])
    assert (mine.tokens[0], mine.twin, held(gateway)) == ([7, 8], None, {"a": [old], "b": []})
    assert gateway.workers["b"].take_cancels() == {new}


async def test_beams_that_replay_have_not_won_until_a_token_is_new():
    gateway, mine, old, new = await hedged(beams={"width": 2})
    gateway.say("b", new, 0, [7])
    assert mine.id == old
    gateway.say("b", new, 1, [8])
    assert (mine.id, mine.tokens[0]) == (new, [7, 8])


@pytest.mark.parametrize(("lost", "left"), ["ab", "ba"])
async def test_either_worker_may_die_and_that_is_a_strike(lost, left):
    gateway, mine, old, new = await hedged()
    gateway.leave(gateway.workers[lost])
    assert (mine.strikes, mine.twin, mine.owner) == (1, None, gateway.workers[left])
    gateway.say(left, old if left == "a" else new, 1, [8], last=True)
    assert (mine.tokens[0], gateway._attempts) == ([7, 8], {})


async def test_a_cancel_frees_both():
    gateway, mine, old, new = await hedged()
    gateway.withdraw(mine)
    assert [worker.take_cancels() for worker in gateway.workers.values()] == [{old}, {new}]
    assert gateway._attempts == {}


async def test_a_twin_that_nobody_claimed_goes_with_its_originals_worker():
    mine = await running(gateway := Gateway("ab"))
    stall(gateway)
    gateway.claim(gateway.workers["a"], [mine.twin.id])
    assert not mine.twin.owner
    gateway.leave(gateway.workers["a"])
    assert (mine.twin, await gateway.lists()) == (None, {"f": [mine.id]})


async def test_a_worker_that_reports_its_own_stall_is_hedged_once():
    mine = await running(gateway := Gateway("ab"))
    gateway.note_room(gateway.workers["a"], Room(stalled=True))
    for _ in range(3):
        gateway.hedge("f")
    assert await gateway.lists() == {"b": [mine.twin.id]}


@pytest.mark.parametrize("case", ["full", "most stalled", "inexact", "bulk", "struck"])
async def test_nothing_is_hedged_where_it_would_do_harm_or_no_good(case):
    gateway = Gateway("abc", hello={"exact": case != "inexact"})
    mine = await running(gateway, job=Job(Caller("x"), bulk=case == "bulk"))
    mine.strikes = int(case == "struck")
    for name in "bc" if case == "full" else "":
        gateway.note_room(gateway.workers[name], FULL)
    stall(gateway, "ab" if case == "most stalled" else "a")
    assert mine.twin is None


async def test_twins_fill_only_free_places_and_stalls_that_keep_coming_run_out_of_budget():
    gateway = Gateway("ab", hello={"max_sequences": 8})
    rows, counts = [await running(gateway) for _ in range(8)], []
    for _ in range(3):
        await running(gateway, "b")
    for position in range(1, 4):
        stall(gateway)
        counts.append(sum(row.twin is not None for row in rows))
        for row in rows:
            gateway.say("a", row.id, position, [7])
    assert counts == [5, 3, 0]
