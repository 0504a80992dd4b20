"""The unclaimed attempts of one list in the queue: a backlog here and a few batches there."""

from dataclasses import replace

from tokenloom.runtime.queue import Producer
from tokenloom_gateway.admission.capacity import Pace
from tokenloom_gateway.dispatch.attempts import Attempt, Job
from tokenloom_gateway.dispatch.backlog import Backlog
from tokenloom_gateway.dispatch.batches import BATCH_ROWS, Packer, Pushed
from tokenloom_gateway.dispatch.flows import Flows

_FEW_ROWS = 8  # A request with more takes turns with its caller's others, as a connection would.


class Line:
    def __init__(self, name: str, queue: Producer, gateway_address: str):
        self._backlog: Backlog[Attempt] = Backlog()
        self.flows = Flows()
        self._name = name
        self._queue = queue
        self._gateway_address = gateway_address
        self._pushed: list[Pushed] = []
        self._batch_of: dict[Attempt, Pushed] = {}
        self.pace = Pace()

    def __len__(self) -> int:
        return len(self._backlog) + len(self._batch_of)

    def attempts(self) -> list[Attempt]:
        return [*self._batch_of, *self._backlog]

    def add(self, attempt: Attempt, retry: bool) -> None:
        self.flows.add(attempt)
        if retry:
            self._backlog.add_retry(attempt)
            return
        sender, group = attempt.job.caller, attempt.job.group
        if group.rows > _FEW_ROWS:
            sender = replace(sender, connection=str(group.id))
        self._backlog.add(attempt, sender)
        self.pace.filled()

    def discard(self, attempt: Attempt, popped: bool) -> bool:
        """`popped`: a worker claimed it from this list. Returns whether it was in a batch."""
        self._backlog.discard(attempt)
        self.flows.discard(attempt)
        if batch := self._batch_of.pop(attempt, None):
            batch.unclaimed.remove(attempt)
            batch.popped |= popped
        if not self:
            self.pace.emptied()
        return batch is not None

    def check_deadline(self, job: Job, running: int) -> None:
        """In the batches, only rows like its own hold it up: an offer takes it past the others."""
        ahead = self._backlog.ahead_of(job.caller)
        if job.group.rows > _FEW_ROWS:
            ahead += self.flows.count(job.caller, several=True)
        else:
            jobs = (attempt.job for attempt in self._batch_of)
            ahead += sum(
                j.caller.name == job.caller.name and j.group.rows <= _FEW_ROWS for j in jobs
            )
        self.pace.check(ahead, running)

    async def refill(self, workers: int) -> None:
        """Keeps a batch ready for each worker, and one more."""
        for batch in [batch for batch in self._pushed if not batch.unclaimed]:
            self._pushed.remove(batch)
            if not batch.popped:
                await self._queue.remove(self._name, batch.entry)
        # A burst is spread over the workers rather than handed whole to the first that pops.
        share = min(BATCH_ROWS, -(-len(self._backlog) // max(workers, 1)))
        while workers and self._backlog and len(self._pushed) <= workers:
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
                    self._backlog.add_retry(attempt)
            batch.missed = missed

    def _cut(self, rows: int) -> Pushed:
        packer = Packer(rows)
        while self._backlog and packer.add(self._backlog.peek()):
            self._backlog.pop()
        self._pushed.append(batch := packer.pack(self._gateway_address))
        self._batch_of |= dict.fromkeys(packer.attempts, batch)
        return batch
