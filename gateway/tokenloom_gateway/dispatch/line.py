"""The unclaimed attempts of one list in the queue: a backlog here and a few batches there."""

from dataclasses import dataclass

from tokenloom.runtime.padding import pad_left
from tokenloom.runtime.queue import Producer
from tokenloom.v1.worker_pb2 import Batch
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.dispatch.attempts import Attempt
from tokenloom_gateway.dispatch.backlog import Backlog
from tokenloom_gateway.dispatch.punctuality import Pace

BATCH_ROWS = 32
BATCH_TOKENS = 16_384  # Padding included. A longer prompt travels alone.
BATCH_BYTES = 2 << 20  # Of the rows, besides their prompts.


@dataclass(eq=False)
class _Pushed:
    entry: bytes
    unclaimed: set[Attempt]
    popped: bool = False
    missed: bool = False  # The last audit did not find it in the queue.


class Line:
    def __init__(self, name: str, queue: Producer, gateway_address: str):
        self.backlog: Backlog[Attempt] = Backlog()
        self._name = name
        self._queue = queue
        self._gateway_address = gateway_address
        self._pushed: list[_Pushed] = []
        self._batch_of: dict[Attempt, _Pushed] = {}
        self.pace = Pace()

    def __len__(self) -> int:
        return len(self.backlog) + len(self._batch_of)

    def attempts(self) -> list[Attempt]:
        return [*self._batch_of, *self.backlog]

    def discard(self, attempt: Attempt) -> bool:
        """Returns whether it was in a batch."""
        self.backlog.discard(attempt)
        if batch := self._batch_of.pop(attempt, None):
            batch.unclaimed.remove(attempt)
            batch.popped |= attempt.owner is not None
        if not self:
            self.pace.emptied()
        return batch is not None

    def check_deadline(self, caller: Caller, running: int) -> None:
        self.pace.check(len(self._batch_of) + self.backlog.ahead_of(caller), running)

    async def refill(self, workers: int) -> None:
        """Keeps a batch ready for each worker, and one more."""
        for batch in [batch for batch in self._pushed if not batch.unclaimed]:
            self._pushed.remove(batch)
            if not batch.popped:
                await self._queue.remove(self._name, batch.entry)
        # A burst is spread over the workers rather than handed whole to the first that pops.
        share = min(BATCH_ROWS, -(-len(self.backlog) // max(workers, 1)))
        while workers and self.backlog and len(self._pushed) <= workers:
            # Recorded first: a push that seems to fail may have landed, which the audit settles.
            await self._queue.push(self._name, self._cut(share).entry)

    async def audit(self) -> None:
        """Takes back a batch that is unclaimed and absent from the queue, twice running.

        Once is not enough: a worker may have popped it a moment ago.
        """
        for batch in list(self._pushed):
            missed = not await self._queue.holds(self._name, batch.entry)
            if missed and batch.missed:
                self._pushed.remove(batch)
                for attempt in [each for each, its in self._batch_of.items() if its is batch]:
                    del self._batch_of[attempt]
                    self.backlog.add_retry(attempt)
            batch.missed = missed

    def _cut(self, rows: int) -> _Pushed:
        attempts = [self.backlog.pop()]
        width, size = len(attempts[0].prompt), attempts[0].row.ByteSize()
        while self.backlog and len(attempts) < rows:
            width = max(width, len(self.backlog.peek().prompt))
            size += self.backlog.peek().row.ByteSize()
            if width * (len(attempts) + 1) > BATCH_TOKENS or size > BATCH_BYTES:
                break
            attempts.append(self.backlog.pop())
        message = Batch(
            gateway=self._gateway_address,
            rows=[attempt.row for attempt in attempts],
            prompts=pad_left([attempt.prompt for attempt in attempts]),
        )
        batch = _Pushed(message.SerializeToString(), set(attempts))
        self._pushed.append(batch)
        self._batch_of |= dict.fromkeys(attempts, batch)
        return batch
