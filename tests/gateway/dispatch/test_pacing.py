import asyncio

from tokenloom_gateway.dispatch import pacing


async def test_only_a_rate_that_lasts_is_spaced_out(monkeypatch):
    async def sleep(seconds):
        waits.append(round(seconds / pacing.GAP_SECONDS))
        now[0] += seconds

    now, waits, pacer = [100.0], [], pacing.Pacer()
    monkeypatch.setattr(pacing.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(asyncio, "sleep", sleep)
    for _ in range(2):
        for _ in range(pacing.FREE_AT_ONCE + 3):
            await pacer.wait()
        now[0] += 1
    assert sum(waits) == 6
