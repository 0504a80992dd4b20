import asyncio

from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import FairQueue, FairSemaphore


def test_hosts_take_turns_and_so_do_the_connections_of_each():
    turns = FairQueue()
    for item in "a1-x", "a1-y", "a2-x", "a3-x", "b1-x", "b1-y":
        turns.add(item, Caller(item[0], connection=item[:2]))
    turns.discard("a3-x")
    assert [turns.pop() for _ in range(len(turns))] == ["a1-x", "b1-x", "a2-x", "b1-y", "a1-y"]
    assert not turns


async def test_a_place_goes_to_callers_in_turn_and_past_those_that_left():
    places, order = FairSemaphore(1), []

    async def use(name):
        async with places.held(Caller(name[0])):
            order.append(name)
            await asyncio.sleep(0)

    async with places.held(Caller("c")):
        tasks = {name: asyncio.create_task(use(name)) for name in ("a1", "a2", "a3", "a4", "b1")}
        await asyncio.sleep(0)
        tasks["a3"].cancel()
    tasks["a1"].cancel()  # It has been given the place, and has not woken yet.
    await asyncio.wait(tasks.values())
    assert order == ["b1", "a2", "a4"]
