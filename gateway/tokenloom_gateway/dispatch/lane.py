"""The unclaimed attempts of one fingerprint."""

import asyncio
import time
from collections.abc import Sequence

from tokenloom.runtime.queue import Producer, QueueError, list_name
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Attempt, Job
from tokenloom_gateway.dispatch.line import Line
from tokenloom_gateway.dispatch.offers import Offers
from tokenloom_gateway.dispatch.registry import Worker


class Lane:
    def __init__(self, fingerprint: str, queue: Producer, gateway_address: str):
        self._lines = {
            bulk: Line(list_name(fingerprint, bulk), queue, gateway_address)
            for bulk in (False, True)
        }
        self._offers = Offers(queue, gateway_address)
        # Suspects go out one at a time, so that the one that kills workers fails alone.
        self._suspects: dict[Attempt, None] = {}
        self._on_trial: Attempt | None = None
        self.changed = asyncio.Event()
        self.last_served = time.monotonic()
        self.refusal: QueueError | None = None  # The queue's latest, since then.

    def __len__(self) -> int:
        return sum(map(len, self._lines.values())) + len(self._suspects)

    def attempts(self) -> list[Attempt]:
        lined_up = [attempt for line in self._lines.values() for attempt in line.attempts()]
        return [*lined_up, *self._suspects]

    def count(self, caller: Caller, bulk: bool, several: bool) -> int:
        """The caller's rows of that priority, in requests of several rows or of one."""
        return self._lines[bulk].flows.count(caller, several)

    def add(self, attempt: Attempt, retry: bool = False) -> None:
        if not self:
            self.mark_served()
        if attempt.row.suspect:
            self._suspects[attempt] = None
        else:
            self._lines[attempt.job.bulk].add(attempt, retry)
        self.changed.set()

    def mark_served(self) -> None:
        """A worker has joined or is at work, or there is nothing for one to do."""
        self.last_served, self.refusal = time.monotonic(), None

    def finished(self, job: Job) -> None:
        self._lines[job.bulk].pace.finished()

    def check_deadline(self, job: Job, running: int) -> None:
        self._lines[job.bulk].check_deadline(job, running)

    def end_trial(self, attempt: Attempt) -> None:
        if attempt is self._on_trial:
            self._on_trial = None
            self.changed.set()

    def discard(self, attempt: Attempt) -> None:
        """For an attempt that was claimed or is no longer wanted."""
        if attempt.owner:
            self.mark_served()
        self._suspects.pop(attempt, None)
        offered = self._offers.discard(attempt)
        popped = attempt.owner is not None and not offered
        if self._lines[attempt.job.bulk].discard(attempt, popped) or offered:
            self.changed.set()

    async def refill(self, workers: int) -> None:
        if self._suspects and not self._on_trial:
            del self._suspects[suspect := next(iter(self._suspects))]
            self._on_trial = suspect
            self._lines[suspect.job.bulk].add(suspect, retry=True)
        for line in self._lines.values():
            await line.refill(workers)

    async def offer(self, workers: Sequence[Worker]) -> None:
        await self._offers.refill(workers, {bulk: line.flows for bulk, line in self._lines.items()})

    async def audit(self) -> None:
        await self._offers.audit()
        for line in self._lines.values():
            await line.audit()
