"""A worker's streams to all the gateways."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator

from tokenloom.runtime.queue import Consumer
from tokenloom.runtime.queue.outage import Outage
from tokenloom.runtime.tasks import Signal
from tokenloom.runtime.trust import Trust
from tokenloom.v1.status_pb2 import WorkerLoad
from tokenloom.v1.worker_pb2 import AttachRequest, Hello, Leave, Step
from tokenloom_model.serving.link import Link

_DISCOVERY_SECONDS = 0.5
_HEARTBEAT_SECONDS = 0.4
_REPORT_SECONDS = 1.0
_GOODBYE_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Links:
    def __init__(
        self,
        hello: Hello,
        trust: Trust,
        drop: Callable[[Link, Iterable[int]], None],
        changed: Signal,
    ):
        """`drop` is told of the attempts that a gateway cancels, or that a closed stream held."""
        self._hello = hello
        self._trust = trust
        self._drop = drop
        self._changed = changed
        self._queue: Consumer | None = None
        self._links: dict[str, Link] = {}
        self._last_failure = ("", "")
        self._load: WorkerLoad | None = None
        self._next_report = 0.0

    def __iter__(self) -> Iterator[Link]:
        return iter(list(self._links.values()))

    async def discover(self, queue: Consumer, paused: Callable[[], bool]) -> None:
        """Keeps dialling every gateway that the queue lists."""
        self._queue, outage = queue, Outage()
        while True:
            with outage:
                for address in await queue.gateways():
                    if not paused():
                        self.dial(address)
            await asyncio.sleep(_DISCOVERY_SECONDS)

    def dial(self, address: str) -> Link:
        if address not in self._links:
            self._links[address] = Link(
                address, self._trust, self._hello, self._heard, self._closed, self._queue
            )
            if self._load:
                self._links[address].send(AttachRequest(load=self._load))
        return self._links[address]

    def report(self, load: WorkerLoad) -> None:
        if load != self._load and time.monotonic() >= self._next_report:
            self._load, self._next_report = load, time.monotonic() + _REPORT_SECONDS
            for link in self:
                link.send(AttachRequest(load=load))

    def beat(self) -> None:
        for link in self:
            if time.monotonic() - link.last_sent > _HEARTBEAT_SECONDS:
                link.send(AttachRequest(step=Step()))

    def announce_leaving(self) -> None:
        for link in self:
            link.send(AttachRequest(leave=Leave()))

    async def leave(self) -> None:
        """Each gateway ends the stream once it has read everything up to this."""
        for link in self:
            link.send(AttachRequest(leave=Leave(now=True)))
        if tasks := [link.task for link in self if link.up]:
            await asyncio.wait(tasks, timeout=_GOODBYE_SECONDS)
        await self.close()

    async def close(self) -> None:
        for link in self:
            link.close()
        await asyncio.gather(*(link.task for link in self), return_exceptions=True)

    def _heard(self, link: Link, cancelled: Iterable[int]) -> None:
        self._drop(link, cancelled)
        self._changed.notify()

    def _closed(self, link: Link) -> None:
        if link.failure and (link.rows or self._last_failure != (link.address, link.failure)):
            _log.info("No stream to the gateway at %s: %s", link.address, link.failure)
        self._last_failure = link.address, link.failure
        del self._links[link.address]
        self._heard(link, list(link.rows))
