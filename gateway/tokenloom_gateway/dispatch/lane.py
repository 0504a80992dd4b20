"""The unclaimed attempts of one fingerprint: a backlog here and a few batches in the queue."""

import asyncio
import time
from dataclasses import dataclass

from tokenloom.runtime.padding import pad_left
from tokenloom.runtime.queue import Producer
from tokenloom.v1.worker_pb2 import Batch
from tokenloom_gateway.dispatch.attempts import Attempt
from tokenloom_gateway.dispatch.backlog import Backlog

BATCH_ROWS = 32
BATCH_TOKENS = 16_384  # Padding included. A longer prompt travels alone.
BATCH_BYTES = 2 << 20  # Of the rows, besides their prompts.


@dataclass(eq=False)
class _Pushed:
    entry: bytes
    unclaimed: set[Attempt]
    popped: bool = False
    missed: bool = False  # The last audit did not find it in the queue.


class Lane:
    def __init__(self, fingerprint: str, queue: Producer, gateway_address: str):
        self._fingerprint = fingerprint
        self._queue = queue
        self._gateway_address = gateway_address
        self._backlog: Backlog[Attempt] = Backlog()
        self._pushed: list[_Pushed] = []
        self._batch_of: dict[Attempt, _Pushed] = {}
        # Suspects go out one at a time, so that the one that kills workers fails alone.
        self._suspects: dict[Attempt, None] = {}
        self._on_trial: Attempt | None = None
        self.changed = asyncio.Event()
        self.last_served = time.monotonic()  # When it last had a worker, or nothing for one to do.

    def __len__(self) -> int:
        return len(self._backlog) + len(self._batch_of) + len(self._suspects)

    def attempts(self) -> list[Attempt]:
        return [*self._batch_of, *self._backlog, *self._suspects]

    def add(self, attempt: Attempt, retry: bool = False) -> None:
        if not self:
            self.last_served = time.monotonic()
        if attempt.row.suspect:
            self._suspects[attempt] = None
        elif retry:
            self._backlog.add_retry(attempt)
        else:
            self._backlog.add(attempt, attempt.job.caller.name, attempt.job.bulk)
        self.changed.set()

    def end_trial(self, attempt: Attempt) -> None:
        if attempt is self._on_trial:
            self._on_trial = None
            self.changed.set()

    def discard(self, attempt: Attempt) -> None:
        """For an attempt that was claimed or is no longer wanted."""
        self._backlog.discard(attempt)
        self._suspects.pop(attempt, None)
        if batch := self._batch_of.pop(attempt, None):
            batch.unclaimed.remove(attempt)
            batch.popped |= attempt.owner is not None
            self.changed.set()

    async def refill(self, workers: int) -> None:
        """Keeps a batch ready for each worker, and one more."""
        for batch in [batch for batch in self._pushed if not batch.unclaimed]:
            self._pushed.remove(batch)
            if not batch.popped:
                await self._queue.remove(self._fingerprint, batch.entry)
        if self._suspects and not self._on_trial:
            del self._suspects[suspect := next(iter(self._suspects))]
            self._on_trial = suspect
            self._backlog.add_retry(suspect)
        # A burst is spread over the workers rather than handed whole to the first that pops.
        share = min(BATCH_ROWS, -(-len(self._backlog) // max(workers, 1)))
        while workers and self._backlog and len(self._pushed) <= workers:
            # Recorded first: a push that seems to fail may have landed, which the audit settles.
            await self._queue.push(self._fingerprint, self._cut(share).entry)

    async def audit(self) -> None:
        """Takes back a batch that is unclaimed and absent from the queue, twice running.

        Once is not enough: a worker may have popped it a moment ago.
        """
        for batch in list(self._pushed):
            missed = not await self._queue.holds(self._fingerprint, batch.entry)
            if missed and batch.missed:
                self._pushed.remove(batch)
                for attempt in [each for each, its in self._batch_of.items() if its is batch]:
                    del self._batch_of[attempt]
                    self._backlog.add_retry(attempt)
            batch.missed = missed

    def _cut(self, rows: int) -> _Pushed:
        attempts = [self._backlog.pop()]
        width, size = len(attempts[0].prompt), attempts[0].row.ByteSize()
        while self._backlog and len(attempts) < rows:
            width = max(width, len(self._backlog.peek().prompt))
            size += self._backlog.peek().row.ByteSize()
            if width * (len(attempts) + 1) > BATCH_TOKENS or size > BATCH_BYTES:
                break
            attempts.append(self._backlog.pop())
        message = Batch(
            gateway=self._gateway_address,
            rows=[attempt.row for attempt in attempts],
            prompts=pad_left([attempt.prompt for attempt in attempts]),
        )
        batch = _Pushed(message.SerializeToString(), set(attempts))
        self._pushed.append(batch)
        self._batch_of |= dict.fromkeys(attempts, batch)
        return batch
