"""The gateway's end of the queue: keeps its address advertised and each lane's batches pushed."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from tokenloom.runtime.queue import Producer, QueueError
from tokenloom.runtime.queue.outage import Outage
from tokenloom.runtime.tasks import running
from tokenloom_gateway.dispatch.lane import Lane
from tokenloom_gateway.dispatch.registry import Registry

AUDIT_SECONDS = 1.0
_ADVERTISED_SECONDS = 10.0
_REPUSH_SECONDS = 4 * AUDIT_SECONDS  # A lost batch has been pushed again by then.
_log = logging.getLogger(__name__)


class Feeder:
    def __init__(
        self,
        queue: Producer,
        address: str,
        registry: Registry,
        patience: float,
        give_up: Callable[[Lane, str], None],
        rebalance: Callable[[str], None],
    ):
        """`give_up` gets a lane that has lacked the queue or a worker for too long, and why.

        `rebalance` gets a fingerprint that has no unclaimed attempt, once an audit.
        """
        self.lanes: dict[str, Lane] = {}
        self._queue = queue
        self._address = address
        self._registry = registry
        self._patience = patience
        self._give_up = give_up
        self._rebalance = rebalance
        self._new_lanes: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._outage = Outage()

    @property
    def reachable(self) -> bool:
        return self._outage.error is None

    def open_lane(self, fingerprint: str, model: str) -> None:
        if fingerprint not in self.lanes:
            self.lanes[fingerprint] = Lane(fingerprint, self._queue, self._address)
            self._new_lanes.put_nowait((fingerprint, model))
        self.lanes[fingerprint].mark_served()
        self.lanes[fingerprint].changed.set()

    async def run(self) -> None:
        async with running(self._keep_advertised()), asyncio.TaskGroup() as lanes:
            while True:
                lanes.create_task(self._feed(*await self._new_lanes.get()))

    async def withdraw(self) -> None:
        """Leaves nothing in the queue. What it cannot remove expires."""
        with contextlib.suppress(QueueError, TimeoutError):
            async with asyncio.timeout(AUDIT_SECONDS):
                await self._queue.advertise(self._address, 0)
                for lane in self.lanes.values():
                    await lane.refill(workers=0)
                    await lane.offer(workers=())
        await self._queue.close()

    async def _keep_advertised(self) -> None:
        while True:
            with self._outage:
                await self._queue.advertise(self._address, _ADVERTISED_SECONDS)
            await asyncio.sleep(AUDIT_SECONDS)

    async def _feed(self, fingerprint: str, model: str) -> None:
        lane = self.lanes[fingerprint]
        next_audit = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(AUDIT_SECONDS):
                    await lane.changed.wait()
            lane.changed.clear()
            try:
                if time.monotonic() >= next_audit:
                    await lane.audit()
                    next_audit = time.monotonic() + AUDIT_SECONDS
                    if not lane:
                        self._rebalance(fingerprint)
                await lane.refill(len(self._registry.of_fingerprint(fingerprint)))
                await lane.offer(self._registry.of_fingerprint(fingerprint))
            except QueueError as error:
                lane.refusal = error
            if reason := self._hopeless(lane, fingerprint, model):
                self._give_up(lane, reason)

    def _hopeless(self, lane: Lane, fingerprint: str, model: str) -> str | None:
        """Why the lane's attempts should wait no longer, if so."""
        workers = self._registry.of_fingerprint(fingerprint)
        if not (lane and all(worker.idle for worker in workers)):
            lane.mark_served()
        waited = time.monotonic() - lane.last_served
        if self._outage.seconds > self._patience:
            return str(self._outage.error)
        if not workers and waited > self._patience:
            return (
                f"no model worker for {model} with fingerprint {fingerprint} has taken the "
                f"request over within {self._patience:g} s"
            )
        if waited <= max(self._patience, _REPUSH_SECONDS):
            return None
        cause = self._outage.error or lane.refusal or "check that they run and reach its queue"
        reason = f"this gateway's workers for {model} are idle and get no work: {cause}"
        _log.warning("Failing %d rows: %s", len(lane), reason)
        return reason
