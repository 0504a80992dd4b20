"""Runs a model worker: the engine on the calling thread and the network on another."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable

from tokenloom.runtime.queue import Consumer, QueueError
from tokenloom.runtime.queue.outage import Outage
from tokenloom.runtime.tasks import Signal, running
from tokenloom_model.scheduling.rows import Event
from tokenloom_model.serving.claims import Claims
from tokenloom_model.serving.loop import HEARTBEAT_SECONDS, EngineLoop
from tokenloom_model.startup import LoadedModel

_DISCOVERY_SECONDS = 0.5
_POP_SECONDS = 2.0


class _Network:
    def __init__(self, model: LoadedModel, engine: EngineLoop):
        self._fingerprint = model.fingerprint
        self._engine = engine
        self._claims = Claims(model, engine)
        self._stepped = Signal()
        self._last_step = time.monotonic()
        self._outage = Outage()
        self.stop = asyncio.Event()

    def publish(self, events: list[Event]) -> None:
        self._claims.publish(events)
        self._last_step = time.monotonic()
        self._stepped.notify()

    @property
    def _engine_lives(self) -> bool:
        """A hung engine must neither dial again nor take work that another worker could do."""
        return time.monotonic() - self._last_step < 2 * HEARTBEAT_SECONDS

    async def run(self, open_queue: Callable[[], Consumer]) -> None:
        try:
            queue = open_queue()
            async with running(self._discover(queue), self._take_batches(queue)):
                await self.stop.wait()
            await self._claims.close()
            await queue.close()
        except Exception as error:
            self._engine.fail(error)

    async def _discover(self, queue: Consumer) -> None:
        while True:
            if not self._engine_lives:
                await self._stepped.wait()
            with self._outage:
                for address in await queue.gateways():
                    self._claims.dial(address)
            await asyncio.sleep(_DISCOVERY_SECONDS)

    async def _take_batches(self, queue: Consumer) -> None:
        while True:
            while not (self._engine.has_room and self._engine_lives):
                await self._stepped.wait()
            with contextlib.suppress(QueueError):  # Discovery reports an outage.
                if entry := await queue.pop(self._fingerprint, _POP_SECONDS):
                    self._claims.accept(entry)
                continue
            await asyncio.sleep(_DISCOVERY_SECONDS)


def run_worker(model: LoadedModel, open_queue: Callable[[], Consumer]) -> None:
    """Ends only by an exception, such as the one that a signal handler raises."""
    engine = EngineLoop(model.engine)
    network = _Network(model, engine)
    loop = asyncio.new_event_loop()
    thread = threading.Thread(
        target=loop.run_until_complete, args=(network.run(open_queue),), name="network", daemon=True
    )
    thread.start()

    def publish(events: list[Event]) -> None:
        loop.call_soon_threadsafe(network.publish, events)

    try:
        engine.run(publish)
    finally:
        loop.call_soon_threadsafe(network.stop.set)
        thread.join(timeout=2)
