import asyncio

from tokenloom.runtime.tasks import running
from tokenloom_gateway.admission import gate as gate_module
from tokenloom_gateway.admission.callers import Callers
from tokenloom_gateway.admission.gate import MOST_WRITES, Gate
from tokenloom_gateway.dispatch import waker as waker_module
from tokenloom_gateway.dispatch.waker import AT_ONCE, Waker


async def turns(count=10):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_streams_are_woken_in_order_and_only_while_writes_keep_up(monkeypatch):
    monkeypatch.setattr(waker_module, "BEHIND_SECONDS", -1)
    events = [asyncio.Event() for _ in range(AT_ONCE + 3)]
    waker = Waker(congested=lambda: events[0].is_set())
    for event in (*events, events[0]):
        waker.wake(event)
    async with running(waker.run()):
        await turns()
        assert [event.is_set() for event in events] == [True] * AT_ONCE + [False] * 3
        assert waker.behind
        events[0].clear()
        await turns()
        assert ([event.is_set() for event in events[1:]], waker.behind) == ([True] * 18, False)


async def test_callers_that_have_stopped_reading_hold_up_no_other(monkeypatch):
    monkeypatch.setattr(gate_module, "_BLOCKED_SECONDS", 600)
    gate, never = Gate(Callers({}), write_timeout=600), asyncio.Event()
    async with running(*(gate.delivered(never.wait()) for _ in range(MOST_WRITES))):
        await turns()
        assert gate.congested()
        monkeypatch.setattr(gate_module, "_BLOCKED_SECONDS", 0)
        assert not gate.congested()
