"""All that a worker does besides stepping its engine, on an event loop of its own."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from tokenloom.runtime.health import Health
from tokenloom.runtime.queue import Consumer, QueueError, list_name
from tokenloom.runtime.stopping import Stop
from tokenloom.runtime.tasks import Signal, running
from tokenloom.v1.worker_pb2 import Room
from tokenloom_model.scheduling.rows import Event
from tokenloom_model.serving import wire
from tokenloom_model.serving.claims import Claims
from tokenloom_model.serving.intake import Intake
from tokenloom_model.serving.links import Links
from tokenloom_model.serving.loop import EngineLoop
from tokenloom_model.serving.room import describe, keep_reporting
from tokenloom_model.serving.settings import ServingSettings
from tokenloom_model.serving.watchdog import TICK_SECONDS, Watchdog
from tokenloom_model.startup import ServedModel

_RETRY_SECONDS = 0.5
_POP_SECONDS = 2.0
_log = logging.getLogger(__name__)


class Network:
    def __init__(self, model: ServedModel, engine: EngineLoop, settings: ServingSettings):
        self.stop = Stop()
        self._hello = wire.hello(model)
        self._engine = engine
        self._settings = settings
        self._changed = Signal()
        self._claims = Claims(model, engine)
        self._links = Links(self._hello, settings.trust, self._claims.drop, self._changed)
        self._intake = Intake(self._links, self._claims)
        self._watchdog = Watchdog(settings.step_timeout, model.step_seconds)

    @property
    def hung(self) -> bool:
        return self._watchdog.hung

    def publish(self, events: list[Event]) -> None:
        self._claims.publish(events)
        self._watchdog.stepped()
        self._changed.notify()

    async def run(self, queues: list[Consumer]) -> None:
        """Returns once the worker has been told to stop and has drained.

        Without Redis, each process of the gateway holds a queue.
        """
        health = Health()
        await health.set(ready=True)
        async with (
            health.on_own_port(self._settings.host, self._settings.health_port),
            running(self._keep_beating(health)),
        ):
            async with running(
                *(self._links.discover(queue, lambda: self.hung) for queue in queues),
                keep_reporting(self._links, self._claims, self._room),
                *(
                    self._take_batches(queue, *each)
                    for queue in queues
                    for each in self._lists().items()
                ),
            ):
                await self.stop.asked.wait()
            for queue in queues:
                await queue.close()
            await health.set(ready=False)
            await self._drain()

    async def until_hung(self) -> None:
        """For after `run`: returns when no step has ended for longer than one may take."""
        while not self._watchdog.hung:
            await asyncio.sleep(TICK_SECONDS)
            self._watchdog.tick()

    async def _drain(self) -> None:
        self._links.announce_leaving()
        if self._claims:
            _log.info("Draining %d rows", len(self._claims))
        async with self.stop.grace(self._settings.drain_timeout):
            while self._claims:
                await self._changed.wait()
        if self._claims:
            _log.info("Handing over %d rows", len(self._claims))
        await self._links.leave()

    async def _keep_beating(self, health: Health) -> None:
        """Heartbeats vouch for the engine: gRPC's own pings would outlive a hung one."""
        was_hung = False
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._watchdog.tick()
            if (hung := self._watchdog.hung) != was_hung:
                was_hung = hung
                await health.set(ready=not (hung or self.stop.asked.is_set()), live=not hung)
                if hung:
                    _log.error("A step has run for over %g s; leaving", self._watchdog.patience)
            if hung:
                await self._links.close()
            else:
                self._links.report(self._claims.telemetry.load())
                self._links.beat()

    def _room(self) -> Room:
        room = describe(self._claims, self._engine, self._hello.max_sequences)
        room.stalled = self._watchdog.stalled
        return room

    def _lists(self) -> dict[str, Callable[[], bool]]:
        """The lists to pop, each with whether there is room for its batches."""
        lists: dict[str, Callable[[], bool]] = {self._hello.own_list: lambda: True}
        for name in (self._hello.fingerprint, self._hello.home_list):
            lists[list_name(name, bulk=False)] = lambda: self._engine.has_room
            lists[list_name(name, bulk=True)] = lambda: self._engine.has_bulk_room
        return lists

    async def _take_batches(self, queue: Consumer, name: str, has_room: Callable[[], bool]) -> None:
        while True:
            while not (self._working and has_room()):
                await self._changed.wait()
            with contextlib.suppress(QueueError):  # Discovery reports an outage.
                if entry := await queue.pop(name, _POP_SECONDS):
                    await self._intake.take(entry)
                continue
            await asyncio.sleep(_RETRY_SECONDS)

    @property
    def _working(self) -> bool:
        return any(link.up for link in self._links) and not self._watchdog.late
