import asyncio
import itertools
from types import SimpleNamespace

from tokenloom_gateway.admission import slices
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import all_in_slices


async def test_endless_work_lets_other_work_end_and_stops_when_cancelled():
    counters = [itertools.count() for _ in range(8)]
    endless = [asyncio.create_task(all_in_slices(each, Caller("a"))) for each in counters]
    assert await all_in_slices(range(200_000), Caller("b")) == list(range(200_000))
    for task in endless:
        task.cancel()
    await asyncio.wait(endless)
    reached = [next(each) for each in counters]
    await asyncio.sleep(0.01)
    assert min(reached) > 0
    assert [next(each) for each in counters] == [count + 1 for count in reached]


async def test_a_busy_loop_lets_more_through_in_each_pass(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(slices, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def passes_for(other_seconds):
        async def work():
            await slices.give_way(Caller("a"))
            clock.now += 0.001

        tasks, passes = [asyncio.create_task(work()) for _ in range(200)], 0
        while not all(task.done() for task in tasks):
            clock.now, passes = clock.now + other_seconds, passes + 1
            await asyncio.sleep(0)
        return passes

    assert await passes_for(0) >= 200
    assert 20 <= await passes_for(0.02) <= 30
