import asyncio
import itertools

from tokenloom_gateway.callers import Caller
from tokenloom_gateway.slices import all_in_slices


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
