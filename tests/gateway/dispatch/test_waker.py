import asyncio

from tokenloom.runtime.tasks import running
from tokenloom_gateway.dispatch.waker import FREE_AT_ONCE, TURNS_EACH, Waker


async def test_past_a_first_burst_streams_are_woken_in_order_with_turns_between():
    waker, events = Waker(), [asyncio.Event() for _ in range(FREE_AT_ONCE + 3)]
    for event in (*events, events[0]):
        waker.wake(event)
    async with running(waker.run()):
        for waiting in (2, 1, 0):
            for _ in range(TURNS_EACH):
                await asyncio.sleep(0)
            expected = [True] * (len(events) - waiting) + [False] * waiting
            assert [event.is_set() for event in events] == expected
