"""Owns every attempt from its submission to its one terminal event."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import grpc

from tokenloom.runtime.errors import RequestError, unavailable
from tokenloom.runtime.queue import Producer
from tokenloom.v1 import worker_pb2
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.capacity import check_backlog, check_fits
from tokenloom_gateway.dispatch.attempts import FINAL_STRIKES, Attempt, StrandedError
from tokenloom_gateway.dispatch.feeder import Feeder
from tokenloom_gateway.dispatch.lane import Lane
from tokenloom_gateway.dispatch.own_workers import OwnWorkers
from tokenloom_gateway.dispatch.registry import Registry, Worker
from tokenloom_gateway.dispatch.waker import Waker
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry import waits


class Dispatcher:
    def __init__(self, queue: Producer, address: str, settings: GatewaySettings):
        self.registry = Registry()
        self.feeder = Feeder(
            queue, address, self.registry, settings.queue_timeout, self._give_up, self.rebalance
        )
        self.own_workers = OwnWorkers(self.feeder, self.registry)
        self.waits = waits.Waits()
        self.waker = Waker()
        self._lanes = self.feeder.lanes
        self._max_backlog = settings.max_backlog
        self._attempts: dict[int, Attempt] = {}

    # Requests call these.

    def check_room(self, caller: Caller, bulk: bool) -> None:
        """`submit` checks this too. Asking first saves preparing what will be refused."""
        self._check_backlog(caller, 1, bulk, several=False)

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
        first = attempts[0]
        workers = self.registry.of_fingerprint(first.fingerprint)
        if not (workers or first.job.pinned):
            raise StrandedError
        for worker in workers:  # Any of them may pop it.
            check_fits(first.row, len(first.prompt), worker.hello)
        self._check_backlog(
            first.job.caller, len(attempts), first.job.bulk, first.job.group.rows > 1
        )
        if not first.job.admitted:
            running = sum(len(worker.claims) for worker in workers)
            self._lanes[first.fingerprint].check_deadline(first.job, running)
            first.job.admitted = True
        for attempt in attempts:
            self._queue(attempt, retry=bool(attempt.tokens or attempt.strikes))

    def withdraw(self, attempt: Attempt) -> None:
        """Frees whatever the attempt still holds, wherever it is."""
        if attempt.id in self._attempts:
            self._end(attempt)
            if attempt.owner:
                attempt.owner.cancel(attempt.id)

    # Workers' streams call these.

    def join(self, worker: Worker) -> None:
        self.feeder.open_lane(worker.hello.fingerprint, worker.hello.model)
        self.registry.add(worker)
        waits.start_series(worker.hello.model)

    def retire(self, worker: Worker) -> None:
        """It gets no new work, and keeps what it has claimed."""
        self.registry.discard(worker)
        if self.registry.of_fingerprint(worker.hello.fingerprint):
            return
        busy = {attempt.job for attempt in self._attempts.values() if attempt.owner}
        for attempt in self._lanes[worker.hello.fingerprint].attempts():
            if not (attempt.job.pinned or attempt.job in busy):
                attempt.job.strikes = max(attempt.job.strikes, attempt.strikes)
                self._end(attempt, StrandedError())

    def leave(self, worker: Worker, clean: bool = False) -> None:
        """What it had claimed is pushed again. Only an unclean death earns a strike."""
        model = worker.hello.model
        for attempt in [self._attempts[each] for each in worker.claims]:
            attempt.strikes += not clean
            if attempt.strikes >= FINAL_STRIKES:
                problem = f"{attempt.strikes} workers for {model} died or hung running this request"
                self._end(attempt, RequestError(grpc.StatusCode.INTERNAL, problem))
            elif any(attempt.tokens.values()) and not worker.hello.exact:
                problem = (
                    f"the worker running {model} went away mid-request, and its back end "
                    f"({worker.hello.backend}) is not exact, so no other can go on from there"
                )
                self._end(attempt, unavailable(problem))
            else:
                waits.failed_over(attempt, clean)
                self._release(attempt)
                self._queue(attempt, retry=True)
        self.retire(worker)

    def claim(self, worker: Worker, attempt_ids: Iterable[int]) -> None:
        """The first claim wins."""
        worker.room_is_current = False
        for attempt_id in attempt_ids:
            attempt = self._attempts.get(attempt_id)
            if attempt and not attempt.owner and attempt.fingerprint == worker.hello.fingerprint:
                attempt.owner = worker
                worker.claims[attempt_id] = None
                self.waits.end(attempt)
                self._lanes[attempt.fingerprint].discard(attempt)
            elif attempt_id not in worker.claims:
                worker.cancel(attempt_id)

    def step(self, worker: Worker, step: worker_pb2.Step) -> None:
        for update in step.updates:
            if update.attempt not in worker.claims:
                worker.cancel(update.attempt)
                continue
            attempt = self._attempts[update.attempt]
            struck = attempt.strikes
            try:
                attempt.record(update)
            except RequestError as error:
                self._end(attempt, error)
                worker.cancel(update.attempt)
            self.waker.wake(attempt.wake)
            if attempt.complete:
                self._lanes[attempt.fingerprint].finished(attempt.job)
                self._end(attempt)
            elif struck > attempt.strikes:
                self._lanes[attempt.fingerprint].end_trial(attempt)

    def reject(self, worker: Worker, reject: worker_pb2.Reject) -> None:
        if reject.attempt in worker.claims:
            self._end(self._attempts[reject.attempt], RequestError.from_proto(reject.error))

    def note_room(self, worker: Worker, room: worker_pb2.Room) -> None:
        worker.room, worker.room_is_current = room, True
        if lane := self._lanes[worker.hello.fingerprint]:
            lane.changed.set()

    # The feeder calls this.

    def rebalance(self, fingerprint: str) -> None:
        """Takes rows that wait on a full worker back into the queue, for one that is half empty."""
        rooms = {w: w.room for w in self.registry.of_fingerprint(fingerprint) if w.room}
        places = sum(-(-w.hello.max_sequences // 2) for w, room in rooms.items() if room.half_empty)
        for worker, room in rooms.items():
            for attempt in [self._attempts[each] for each in room.waiting if each in worker.claims]:
                # Beams would start again from the prompt.
                resumable = worker.hello.exact and not attempt.row.HasField("beams")
                if places and (resumable or not attempt.report):
                    places -= 1
                    worker.cancel(attempt.id)
                    self._release(attempt)
                    self._queue(attempt, retry=True)

    def _check_backlog(self, caller: Caller, rows: int, bulk: bool, several: bool) -> None:
        lanes = self._lanes.values()
        waiting = sum(map(len, lanes))

        def own() -> int:
            return sum(lane.count(caller, bulk, several) for lane in lanes)

        check_backlog(waiting, own, rows, bulk, self._max_backlog)

    def _queue(self, attempt: Attempt, retry: bool) -> None:
        attempt.renew()
        self.waits.begin(attempt)
        self._attempts[attempt.id] = attempt
        self._lanes[attempt.fingerprint].add(attempt, retry)

    def _give_up(self, lane: Lane, reason: str) -> None:
        if not self.own_workers.will_serve(lane):
            for attempt in lane.attempts():
                self._end(attempt, unavailable(reason))

    def _end(self, attempt: Attempt, error: RequestError | StrandedError | None = None) -> None:
        self._release(attempt)
        attempt.error = error
        self.waker.wake(attempt.wake)

    def _release(self, attempt: Attempt) -> None:
        del self._attempts[attempt.id]
        self._lanes[attempt.fingerprint].end_trial(attempt)
        if attempt.owner:
            del attempt.owner.claims[attempt.id]
        else:
            self.waits.end(attempt)
            self._lanes[attempt.fingerprint].discard(attempt)
