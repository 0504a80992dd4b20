import asyncio
from types import SimpleNamespace

from tokenloom_gateway.admission.callers import CALLER_NAME
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.dispatch.registry import Registry
from tokenloom_gateway.settings import GatewaySettings


async def test_one_caller_cannot_take_every_place_in_the_wait_for_a_worker():
    dispatcher = SimpleNamespace(registry=Registry(), can_rejoin=lambda model: False)
    tokenizers = SimpleNamespace(hash_by_model={"model": "hash"})
    catalog = Catalog(tokenizers, dispatcher, GatewaySettings(max_backlog=8))

    async def wait(caller):
        CALLER_NAME.set(caller)
        await catalog.wait_for_worker("model")

    waits = [asyncio.create_task(wait(caller)) for caller in "aaaaaaaaab"]
    await asyncio.sleep(0)
    assert [each.done() for each in waits] == [False] * 8 + [True, False]
    assert "8 requests wait" in str(waits[8].exception())
    for each in waits:
        each.cancel()
