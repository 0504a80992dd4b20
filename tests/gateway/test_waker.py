import asyncio

from tokenloom.runtime.tasks import running
from tokenloom_gateway.dispatch.waker import PER_TURN, Waker


async def test_streams_are_woken_in_order_a_few_in_each_turn_of_the_loop():
    waker, events = Waker(), [asyncio.Event() for _ in range(3 * PER_TURN)]
    for event in (*events, events[0]):
        waker.wake(event)
    async with running(waker.run()):
        for turn in (1, 2, 3):
            await asyncio.sleep(0)
            assert [event.is_set() for event in events] == [n < turn * PER_TURN for n in range(48)]
