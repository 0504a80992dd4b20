"""Owns every attempt from its submission to its one terminal event."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import grpc

from tokenloom.runtime import features
from tokenloom.runtime.errors import RequestError, unavailable
from tokenloom.runtime.queue import Producer, QueueError
from tokenloom.runtime.queue.outage import Outage
from tokenloom.runtime.tasks import running
from tokenloom.v1 import worker_pb2
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.capacity import check_backlog, check_fits
from tokenloom_gateway.dispatch.attempts import FINAL_STRIKES, Attempt, StrandedError, next_change
from tokenloom_gateway.dispatch.feeder import Feeder
from tokenloom_gateway.dispatch.pacing import Pacer
from tokenloom_gateway.dispatch.registry import Registry, Worker
from tokenloom_gateway.dispatch.waker import Waker
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_gateway.telemetry import requests

_AUDIT_SECONDS = 1.0
_WATCH_SECONDS = 0.1  # Between checks while a row waits for its home, or a worker is stalled.
# A frozen worker's last pop may still take a batch, so lost ones are then looked for sooner.
_STALLED_AUDIT_SECONDS = 0.2
_ADVERTISED_SECONDS = 10.0
_REPUSH_SECONDS = 4 * _AUDIT_SECONDS  # A lost batch has been pushed again by then.
_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        queue: Producer,
        address: str,
        settings: GatewaySettings,
        congested: Callable[[], bool] = lambda: False,
    ):
        """`congested` says whether enough is being written to callers for now."""
        self.registry = Registry()
        self.feeders: dict[str, Feeder] = {}  # By fingerprint.
        # By model, the fingerprints of workers that this process restarts. Such a worker comes
        # back or the process ends, so waiting for it is not bound by the queue timeout.
        self.supervised: dict[str, str] = {}
        self._queue = queue
        self._address = address
        self._settings = settings
        self._waker = Waker(congested)
        self._outage = Outage()
        self._attempts: dict[int, Attempt] = {}
        self._new_fingerprints: asyncio.Queue[worker_pb2.Hello] = asyncio.Queue()

    @property
    def reachable(self) -> bool:
        return self._outage.error is None

    @property
    def behind(self) -> bool:
        return self._waker.behind

    def can_rejoin(self, model: str) -> bool:
        """A restarted worker finds its gateway through the queue."""
        return model in self.supervised and self.reachable

    def awaits_restart(self, model: str) -> bool:
        return self.can_rejoin(model) and not self.registry.of_fingerprint(self.supervised[model])

    def unclaimed_by_model(self) -> Counter[str]:
        attempts = list(self._attempts.values())  # A copy, since the metrics' thread calls this.
        return Counter(attempt.job.record.model for attempt in attempts if not attempt.owner)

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
        first, job = attempts[0], attempts[0].job
        workers = self.registry.of_fingerprint(first.fingerprint)
        if not (workers or job.pinned):
            raise StrandedError
        able = [w for w in self.registry.kinds_of(first.fingerprint) if first.needs <= w.abilities]
        if workers and not able:
            if job.pinned or first.needs <= job.needs:
                raise self._lacking(first)
            job.needs = first.needs  # It is routed once more, knowing what it needs.
            raise StrandedError
        for worker in able:  # Any of them may get it.
            check_fits(first.row, len(first.prompt), worker.hello)
        self._check_backlog(job.caller, len(attempts), job.bulk, job.group.rows > 1)
        if not job.admitted:
            backlog = self.feeders[first.fingerprint].backlogs[job.bulk]
            if backlog.throughput.known:
                claimed = sum(len(worker.claims) for worker in workers)
                backlog.throughput.check(backlog.rows_ahead(job), claimed)
            job.admitted = True
        if self._settings.prefix_routing and any(worker.hello.prefix_cache for worker in able):
            self.feeders[first.fingerprint].router.add(attempts)
        for attempt in attempts:
            self._enqueue(attempt, retry=bool(attempt.tokens or attempt.strikes))

    async def finish_prompt(self, attempt: Attempt) -> worker_pb2.PromptReport:
        """Runs a row that generates nothing to its end."""
        with self.running([attempt]):
            while not (attempt.complete and attempt.report):
                await next_change(attempt)
        return attempt.report

    def withdraw(self, attempt: Attempt, error: RequestError | None = None) -> None:
        """Frees whatever the attempt still holds, wherever it is."""
        if attempt.id in self._attempts:
            self._end(attempt, error)
            if attempt.owner:
                attempt.owner.cancel(attempt.id)

    # Workers' streams call these.

    def join(self, worker: Worker) -> None:
        if (fingerprint := worker.hello.fingerprint) not in self.feeders:
            self.feeders[fingerprint] = Feeder(fingerprint, self._queue, self._address)
            self._new_fingerprints.put_nowait(worker.hello)
        self.feeders[fingerprint].mark_served()
        self.feeders[fingerprint].changed.set()
        self.registry.add(worker)
        requests.start_series(worker.hello.model)

    def retire(self, worker: Worker) -> None:
        """It gets no new work, and keeps what it has claimed."""
        if worker in self.registry.of_fingerprint(worker.hello.fingerprint):
            self.registry.discard(worker)
            self.feeders[worker.hello.fingerprint].router.drop_worker(worker)
            self.feeders[worker.hello.fingerprint].changed.set()
        if self.registry.of_fingerprint(worker.hello.fingerprint):
            return
        busy = {attempt.job for attempt in self._attempts.values() if attempt.owner}
        for attempt in self.feeders[worker.hello.fingerprint].attempts():
            if not (attempt.job.pinned or attempt.job in busy):
                attempt.job.strikes = max(attempt.job.strikes, attempt.strikes)
                self._end(attempt, StrandedError())

    def leave(self, worker: Worker, clean: bool = False) -> None:
        """What it had claimed is pushed again. Only an unclean death earns a strike."""
        model = worker.hello.model
        for attempt in [self._attempts[each] for each in worker.claims]:
            (attempt.original or attempt).strikes += not clean
            if attempt.original:
                self._end(attempt)
            elif attempt.twin and attempt.twin.owner:
                self._promote(attempt, attempt.twin, "drained" if clean else "lost")
            elif attempt.strikes >= FINAL_STRIKES:
                problem = f"{attempt.strikes} workers for {model} died or hung running this request"
                self._end(attempt, RequestError(grpc.StatusCode.INTERNAL, problem))
            elif any(attempt.tokens.values()) and not worker.hello.exact:
                problem = (
                    f"the worker running {model} went away mid-request, and its back end "
                    f"({worker.hello.backend}) is not exact, so no other can go on from there"
                )
                self._end(attempt, unavailable(problem))
            else:
                attempt.job.record.failed_over("drained" if clean else "lost")
                self._release(attempt)
                self._enqueue(attempt, retry=True)
        self.retire(worker)

    def claim(self, worker: Worker, attempt_ids: Iterable[int]) -> None:
        """The first claim of a worker that can run the attempt wins."""
        worker.room_is_current = False
        for attempt_id in attempt_ids:
            attempt = self._attempts.get(attempt_id)
            if attempt and not attempt.owner and _can_run(worker, attempt):
                attempt.owner = worker
                worker.claims[attempt_id] = None
                attempt.wait.end(timed=not (attempt.job.bulk or attempt.original))
                feeder = self.feeders[attempt.fingerprint]
                if self._settings.prefix_routing:
                    feeder.router.claimed(attempt, worker)
                feeder.discard(attempt)
            elif attempt_id not in worker.claims:
                worker.cancel(attempt_id)

    def step(self, worker: Worker, step: worker_pb2.Step) -> None:
        for update in step.updates:
            if (attempt_id := update.attempt) not in worker.claims:
                worker.cancel(attempt_id)
                continue
            sender = self._attempts[attempt_id]
            attempt = sender.original or sender
            struck = attempt.strikes
            try:
                further = attempt.record(update)
            except RequestError as error:
                self.withdraw(attempt, error)
                continue
            if attempt.twin and sender is attempt:
                self.withdraw(attempt.twin)
            elif attempt.twin and further:
                self._promote(attempt, sender, "stalled")
            self._waker.wake(attempt.wake)
            if attempt.complete:
                self._finish(attempt, worker)
            elif struck > attempt.strikes:
                self.feeders[attempt.fingerprint].end_trial(attempt)

    def reject(self, worker: Worker, reject: worker_pb2.Reject) -> None:
        if reject.attempt in worker.claims:
            self._end(self._attempts[reject.attempt], RequestError.from_proto(reject.error))

    def note_room(self, worker: Worker, room: worker_pb2.Room) -> None:
        worker.room, worker.room_is_current = room, True
        if (feeder := self.feeders[worker.hello.fingerprint]) or room.stalled:
            feeder.changed.set()

    def note_silence(self, worker: Worker) -> None:
        """It lasts until the worker's next message."""
        worker.silent = True
        self.feeders[worker.hello.fingerprint].changed.set()

    # These keep the queue.

    async def run(self) -> None:
        async with (
            running(self._keep_advertised(), self._waker.run()),
            asyncio.TaskGroup() as group,
        ):
            while True:
                hello = await self._new_fingerprints.get()
                group.create_task(self._feed(hello.fingerprint, hello.model))

    async def close(self) -> None:
        """Leaves nothing in the queue. What it cannot remove expires."""
        with contextlib.suppress(QueueError, TimeoutError):
            async with asyncio.timeout(_AUDIT_SECONDS):
                await self._queue.advertise(self._address, 0)
                for feeder in self.feeders.values():
                    await feeder.refill(workers=())
        await self._queue.close()

    async def _keep_advertised(self) -> None:
        while True:
            with self._outage:
                await self._queue.advertise(self._address, _ADVERTISED_SECONDS)
            await asyncio.sleep(_AUDIT_SECONDS)

    async def _feed(self, fingerprint: str, model: str) -> None:
        feeder, audited, stalled = self.feeders[fingerprint], -math.inf, False
        pacer = Pacer()
        while True:
            seconds = _WATCH_SECONDS if stalled or feeder.waits_for_homes else _AUDIT_SECONDS
            timer = asyncio.get_running_loop().call_later(seconds, feeder.changed.set)
            await feeder.changed.wait()
            timer.cancel()
            await pacer.wait()
            feeder.changed.clear()
            if stalled := any(each.stalled for each in self.registry.of_fingerprint(fingerprint)):
                self.hedge(fingerprint)
            try:
                period = _STALLED_AUDIT_SECONDS if stalled else _AUDIT_SECONDS
                if time.monotonic() >= audited + period:
                    await feeder.audit()
                    audited = time.monotonic()
                    if not feeder:
                        self.rebalance(fingerprint)
                await feeder.refill(self.registry.of_fingerprint(fingerprint))
            except QueueError as error:
                feeder.refusal = error
            # At least two audits, since that is how often an able worker is looked for.
            for attempt in feeder.unservable(max(self._settings.queue_timeout, 2 * _AUDIT_SECONDS)):
                self._end(attempt, self._lacking(attempt))
            if reason := self._hopeless(fingerprint, model):
                restarting = filter(self.awaits_restart, self.supervised)
                if fingerprint not in map(self.supervised.get, restarting):
                    for attempt in feeder.attempts():
                        self._end(attempt, unavailable(reason))

    def _hopeless(self, fingerprint: str, model: str) -> str | None:
        """Why the fingerprint's attempts should wait no longer, if so."""
        feeder, workers = self.feeders[fingerprint], self.registry.of_fingerprint(fingerprint)
        if not (feeder and all(worker.idle for worker in workers)):
            feeder.mark_served()
        waited, timeout = time.monotonic() - feeder.last_served, self._settings.queue_timeout
        if self._outage.seconds > timeout:
            return str(self._outage.error)
        if not workers and waited > timeout:
            return (
                f"no model worker for {model} with fingerprint {fingerprint} has taken the "
                f"request over within {timeout:g} s"
            )
        if waited <= max(timeout, _REPUSH_SECONDS):
            return None
        cause = self._outage.error or feeder.refusal or "check that they run and reach its queue"
        reason = f"this gateway's workers for {model} are idle and get no work: {cause}"
        _log.warning("Failing %d rows: %s", len(feeder), reason)
        return reason

    def hedge(self, fingerprint: str) -> None:
        workers = self.registry.of_fingerprint(fingerprint)
        for twin in self.feeders[fingerprint].hedger.twins(workers, self._attempts):
            self._enqueue(twin, retry=True)

    def rebalance(self, fingerprint: str) -> None:
        """Requeues rows that wait on a full worker, if another worker is half empty."""
        workers = self.registry.of_fingerprint(fingerprint)
        rooms = {worker: worker.room for worker in workers if worker.room and not worker.stalled}
        takers = [worker for worker, room in rooms.items() if room.half_empty]
        places = sum(-(-worker.hello.max_sequences // 2) for worker in takers)
        for worker, room in rooms.items():
            for attempt in [self._attempts[each] for each in room.waiting if each in worker.claims]:
                # Beams would start again from the prompt.
                resumable = worker.hello.exact and not attempt.row.HasField("beams")
                settled = attempt.twin or attempt.original or time.monotonic() < attempt.stays_until
                wanted = places and not settled and any(_can_run(t, attempt) for t in takers)
                if wanted and (resumable or not attempt.report):
                    places -= 1
                    worker.cancel(attempt.id)
                    self._release(attempt)
                    self._enqueue(attempt, retry=True)

    def _check_backlog(self, caller: Caller, rows: int, bulk: bool, several: bool) -> None:
        feeders = self.feeders.values()

        def own() -> int:
            return sum(feeder.backlogs[bulk].count(caller, several) for feeder in feeders)

        check_backlog(sum(map(len, feeders)), own, rows, bulk, self._settings.max_backlog)

    def _lacking(self, attempt: Attempt) -> RequestError:
        workers = self.registry.of_fingerprint(attempt.fingerprint)
        lacked = sorted({name for w in workers for name in attempt.needs - w.abilities})
        problem = f"the model workers are of an earlier release, and lack {', '.join(lacked)}"
        if adapter := next((name for name in lacked if name.startswith(features.ADAPTER)), None):
            problem = f"no model worker has {adapter} any more"
        return unavailable(problem, retry_after=1.0)

    def _enqueue(self, attempt: Attempt, retry: bool) -> None:
        attempt.renew()
        self._attempts[attempt.id] = attempt
        self.feeders[attempt.fingerprint].add(attempt, retry)

    def _finish(self, attempt: Attempt, worker: Worker) -> None:
        feeder = self.feeders[attempt.fingerprint]
        feeder.backlogs[attempt.job.bulk].throughput.finished()
        if self._settings.prefix_routing:
            feeder.router.finished(attempt, worker)
            if feeder.router.behind:
                feeder.changed.set()
        self._end(attempt)

    def _promote(self, attempt: Attempt, twin: Attempt, cause: str) -> None:
        """The attempt goes on under its twin's id, at its twin's worker."""
        assert attempt.owner
        attempt.twin = None
        attempt.owner.cancel(attempt.id)
        self._release(attempt)
        attempt.row.attempt, attempt.owner = twin.id, twin.owner
        self._attempts[twin.id] = attempt
        attempt.job.record.failed_over(cause)

    def _end(self, attempt: Attempt, error: RequestError | StrandedError | None = None) -> None:
        self._release(attempt)
        attempt.error = error
        self._waker.wake(attempt.wake)

    def _release(self, attempt: Attempt) -> None:
        del self._attempts[attempt.id]
        if attempt.twin:
            self.withdraw(attempt.twin)
        elif attempt.original:
            attempt.original.twin = None
        self.feeders[attempt.fingerprint].end_trial(attempt)
        if attempt.owner:
            del attempt.owner.claims[attempt.id]
        else:
            attempt.wait.end(timed=False)
            self.feeders[attempt.fingerprint].discard(attempt)


def _can_run(worker: Worker, attempt: Attempt) -> bool:
    if attempt.original and attempt.original.owner is worker:
        return False
    return attempt.fingerprint == worker.hello.fingerprint and attempt.needs <= worker.abilities
