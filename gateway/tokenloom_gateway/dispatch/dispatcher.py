"""Owns every attempt from its submission to its one terminal event."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

import grpc

from tokenloom.runtime.errors import RequestError, unavailable
from tokenloom.runtime.queue import Producer, QueueError
from tokenloom.runtime.queue.outage import Outage
from tokenloom.v1 import worker_pb2
from tokenloom_gateway.dispatch.attempts import Attempt, StrandedError
from tokenloom_gateway.dispatch.capacity import check_fits
from tokenloom_gateway.dispatch.lane import Lane
from tokenloom_gateway.dispatch.registry import Registry, Worker
from tokenloom_gateway.settings import GatewaySettings

AUDIT_SECONDS = 1.0
_ADVERTISED_SECONDS = 10.0


class Dispatcher:
    def __init__(self, queue: Producer, address: str, settings: GatewaySettings):
        self.registry = Registry()
        self._queue = queue
        self._address = address
        self._settings = settings
        self._attempts: dict[int, Attempt] = {}
        self._lanes: dict[str, Lane] = {}
        self._new_lanes: asyncio.Queue[str] = asyncio.Queue()
        self._outage = Outage()

    # Requests call these.

    @contextlib.contextmanager
    def running(self, attempts: Sequence[Attempt]) -> Iterator[None]:
        """However the block ends, nothing of the attempts is left running."""
        self.submit(attempts)
        try:
            yield
        finally:
            for attempt in attempts:
                self.withdraw(attempt)

    def submit(self, attempts: Sequence[Attempt]) -> None:
        """Takes all of one request's attempts, or none."""
        workers = self.registry.of_fingerprint(attempts[0].fingerprint)
        if not workers:
            raise StrandedError
        for worker in workers:  # Any of them may pop it.
            check_fits(attempts[0].row, len(attempts[0].prompt), worker.hello)
        waiting = sum(len(lane) for lane in self._lanes.values())
        if waiting + len(attempts) > self._settings.max_backlog:
            raise RequestError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"{waiting} rows wait for a worker, this request adds {len(attempts)} and the "
                f"limit is {self._settings.max_backlog}; try again later",
            )
        for attempt in attempts:
            self._attempts[attempt.id] = attempt
            self._lanes[attempt.fingerprint].add(attempt)

    def withdraw(self, attempt: Attempt) -> None:
        """Frees whatever the attempt still holds, wherever it is."""
        if attempt.id in self._attempts:
            self._end(attempt)
            if attempt.owner:
                attempt.owner.cancels.put_nowait(attempt.id)

    # Workers' streams call these.

    def join(self, worker: Worker) -> None:
        fingerprint = worker.hello.fingerprint
        if fingerprint not in self._lanes:
            self._lanes[fingerprint] = Lane(fingerprint, self._queue, self._address)
            self._new_lanes.put_nowait(fingerprint)
        self._lanes[fingerprint].changed.set()
        self.registry.add(worker)

    def leave(self, worker: Worker) -> None:
        self.registry.remove(worker)
        for attempt_id in list(worker.claims):
            lost = unavailable(f"the worker running {worker.hello.model} went away mid-request")
            self._end(self._attempts[attempt_id], lost)
        if not self.registry.of_fingerprint(worker.hello.fingerprint):
            for attempt in self._lanes[worker.hello.fingerprint].attempts():
                self._end(attempt, StrandedError())

    def claim(self, worker: Worker, attempt_ids: Iterable[int]) -> None:
        """The first claim wins."""
        for attempt_id in attempt_ids:
            attempt = self._attempts.get(attempt_id)
            if attempt and not attempt.owner and attempt.fingerprint == worker.hello.fingerprint:
                attempt.owner = worker
                worker.claims.add(attempt_id)
                self._lanes[attempt.fingerprint].discard(attempt)
            elif attempt_id not in worker.claims:
                worker.cancels.put_nowait(attempt_id)

    def step(self, worker: Worker, step: worker_pb2.Step) -> None:
        for update in step.updates:
            if update.attempt not in worker.claims:
                worker.cancels.put_nowait(update.attempt)
                continue
            attempt = self._attempts[update.attempt]
            if not attempt.record(update):
                problem = f"the worker sent token {update.position} out of order"
                self._end(attempt, RequestError(grpc.StatusCode.INTERNAL, problem))
                worker.cancels.put_nowait(update.attempt)
            elif attempt.complete:
                self._end(attempt)

    def reject(self, worker: Worker, reject: worker_pb2.Reject) -> None:
        if reject.attempt in worker.claims:
            self._end(self._attempts[reject.attempt], RequestError.from_proto(reject.error))

    # The gateway runs these for as long as it lives.

    async def keep_advertised(self) -> None:
        while True:
            with self._outage:
                await self._queue.advertise(self._address, _ADVERTISED_SECONDS)
            await asyncio.sleep(AUDIT_SECONDS)

    async def keep_queue_filled(self) -> None:
        async with asyncio.TaskGroup() as lanes:
            while True:
                lanes.create_task(self._feed(await self._new_lanes.get()))

    async def _feed(self, fingerprint: str) -> None:
        lane = self._lanes[fingerprint]
        next_audit = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(AUDIT_SECONDS):
                    await lane.changed.wait()
            lane.changed.clear()
            with contextlib.suppress(QueueError):  # Advertising, also a write, sees the outage.
                if time.monotonic() >= next_audit:
                    next_audit = time.monotonic() + AUDIT_SECONDS
                    await lane.audit()
                await lane.refill(len(self.registry.of_fingerprint(fingerprint)))
            if self._outage.seconds > self._settings.queue_timeout:
                for attempt in lane.attempts():
                    self._end(attempt, unavailable(str(self._outage.error)))

    def _end(self, attempt: Attempt, error: RequestError | StrandedError | None = None) -> None:
        del self._attempts[attempt.id]
        if attempt.owner:
            attempt.owner.claims.remove(attempt.id)
        else:
            self._lanes[attempt.fingerprint].discard(attempt)
        attempt.error = error
        attempt.wake.set()
