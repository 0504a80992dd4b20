"""The unclaimed attempts of one fingerprint and priority, here or in batches in the queue."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tokenloom.runtime.padding import pad_left
from tokenloom.runtime.queue import Producer, list_name
from tokenloom.v1 import worker_pb2
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.capacity import Throughput
from tokenloom_gateway.admission.turns import FairQueue
from tokenloom_gateway.dispatch.attempts import Attempt, Group, Job
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.dispatch.routing import Fleet, Router

BATCH_ROWS = 32
BATCH_TOKENS = 16_384  # Padding included. A longer prompt travels alone.
BATCH_BYTES = 2 << 20  # Of the rows, besides their prompts.
_FEW_ROWS = 8  # A request with more takes turns with its caller's others, as a connection would.
Flow = Group | str  # A request of several rows, or one connection's requests of one row.


@dataclass(eq=False)
class Batch:
    """An entry of the queue."""

    entry: bytes
    unclaimed: set[Attempt]
    list_name: str
    home: Worker | None = None
    moved_at: float = 0.0  # When it was pushed, or its home last took one that was ahead of it.
    patience: float = 0.0  # How long it waits from then.
    popped: bool = False
    missed: bool = False  # The last audit found it overdue.


class Packer:
    """Gathers the attempts of one batch. The first always fits."""

    def __init__(self, rows: int = BATCH_ROWS, tokens: int = BATCH_TOKENS):
        self.attempts: list[Attempt] = []
        self._most_rows = rows
        self._most_tokens = tokens
        self._width = self._bytes = 0

    def add(self, attempt: Attempt) -> bool:
        """Returns whether it fitted."""
        rows = len(self.attempts) + 1
        width, size = max(self._width, len(attempt.prompt)), self._bytes + attempt.row.ByteSize()
        if self.attempts and (
            rows > self._most_rows or width * rows > self._most_tokens or size > BATCH_BYTES
        ):
            return False
        self.attempts.append(attempt)
        self._width, self._bytes = width, size
        return True

    def pack(self, gateway_address: str, list_name: str) -> Batch:
        message = worker_pb2.Batch(
            gateway=gateway_address,
            rows=[attempt.row for attempt in self.attempts],
            prompts=pad_left([attempt.prompt for attempt in self.attempts]),
        )
        return Batch(message.SerializeToString(), set(self.attempts), list_name)


class Backlog:
    """Feeds a shared list and the workers' home lists: retries first, then callers round robin."""

    def __init__(
        self, fingerprint: str, bulk: bool, queue: Producer, gateway_address: str, router: Router
    ):
        self.throughput = Throughput()
        # Attempts whose turn has come but that some worker cannot run, so that they stay off the
        # shared list. Each has the last time at which a worker that can run it was alive.
        self.restricted: dict[Attempt, float] = {}
        self._shared_list = list_name(fingerprint, bulk)
        self._bulk = bulk
        self._router = router
        self._queue = queue
        self._gateway_address = gateway_address
        self._retries: dict[Attempt, None] = {}
        self._new = FairQueue[Attempt]()
        self._batches: list[Batch] = []
        self._batch_of: dict[Attempt, Batch] = {}
        self._flow_of: dict[Attempt, Flow] = {}  # Every attempt, wherever it waits.
        self._flows: dict[bytes, dict[Flow, dict[Attempt, None]]] = {}  # By caller.

    def __len__(self) -> int:
        return len(self._flow_of)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._flow_of)

    @property
    def waits_for_homes(self) -> bool:
        return any(batch.home for batch in self._batches)

    def count(self, caller: Caller, several: bool) -> int:
        """The caller's rows in requests of several rows, or of one."""
        flows = self._flows.get(caller.id, {})
        return sum(len(rows) for flow, rows in flows.items() if isinstance(flow, Group) == several)

    def add(self, attempt: Attempt, retry: bool) -> None:
        caller, group = attempt.job.caller, attempt.job.group
        self._flow_of[attempt] = flow = group if group.rows > 1 else caller.connection
        self._flows.setdefault(caller.id, {}).setdefault(flow, {})[attempt] = None
        if retry:
            self._retries[attempt] = None
            return
        if group.rows > _FEW_ROWS:
            caller = replace(caller, connection=str(group.id))
        self._new.add(attempt, caller)
        self.throughput.filled()

    def discard(self, attempt: Attempt, popped: bool) -> bool:
        """`popped`: a worker claimed it from its batch. Returns whether it was in a batch."""
        if (flow := self._flow_of.pop(attempt, None)) is None:
            return False
        flows = self._flows[attempt.job.caller.id]
        del flows[flow][attempt]
        if not flows[flow]:
            del flows[flow]
        if not flows:
            del self._flows[attempt.job.caller.id]
        self._new.discard(attempt)
        self._retries.pop(attempt, None)
        self.restricted.pop(attempt, None)
        if batch := self._batch_of.pop(attempt, None):
            batch.unclaimed.remove(attempt)
            if popped and not batch.popped:
                self._note_popped(batch)
        if not self:
            self.throughput.emptied()
        return batch is not None

    def rows_ahead(self, job: Job) -> int:
        """Of pushed rows, only those like its own count: an offer takes it past the others."""
        ahead = len(self._retries) + self._new.ahead_of(job.caller)
        if job.group.rows > _FEW_ROWS:
            return ahead + self.count(job.caller, several=True)
        pushed = (attempt.job for attempt in self._batch_of)
        name = job.caller.name
        return ahead + sum(j.caller.name == name and j.group.rows <= _FEW_ROWS for j in pushed)

    def owed(
        self, openings: worker_pb2.Openings, eligible: Callable[[Attempt], bool]
    ) -> Iterator[Attempt]:
        """The attempts that a full worker would start, for their callers to have a fair share."""
        listed = {each.caller: each for each in openings.callers}
        given = 0
        for caller, flows in self._flows.items():
            own = listed.get(caller)
            places = own.places if own else openings.new_caller
            if not (places or (own and (own.new_request or any(own.requests.values())))):
                continue
            for attempts in flows.values():
                for attempt in attempts:
                    group = attempt.job.group.id
                    for_request = own.requests.get(group, own.new_request) if own else 0
                    if given >= max(places, for_request):
                        break
                    if eligible(attempt) and not attempt.row.suspect:
                        given += attempt.row.beams.width or 1
                        yield attempt

    async def refill(self, workers: Sequence[Worker]) -> None:
        for attempt in list(self.restricted):
            able = [attempt.needs <= worker.abilities for worker in workers]
            if all(able):
                del self.restricted[attempt]
                self._retries[attempt] = None
            elif any(able):
                self.restricted[attempt] = time.monotonic()
        for batch in list(self._batches):
            if not batch.unclaimed or (batch.home and self._spills(batch, batch.home, workers)):
                self._take_back(batch)
                if not batch.popped:
                    await self._queue.remove(batch.list_name, batch.entry)
        # Recorded first: a push that seems to fail may have landed, which the audit settles.
        for batch in self._new_batches(workers) if workers and (self._retries or self._new) else ():
            await self._queue.push(batch.list_name, batch.entry)

    async def audit(self) -> None:
        """Takes back a batch that is unclaimed and absent from the queue at two audits in a row.

        One is not enough: a worker may have popped it a moment ago.
        """
        for batch in list(self._batches):
            missed = not await self._queue.holds(batch.list_name, batch.entry)
            if missed and batch.missed:
                self._take_back(batch)
            batch.missed = missed

    def _note_popped(self, batch: Batch) -> None:
        batch.popped = True
        if batch.home:
            for behind in self._batches[self._batches.index(batch) :]:
                if behind.home is batch.home:
                    behind.moved_at = time.monotonic()

    def _spills(self, batch: Batch, home: Worker, workers: Sequence[Worker]) -> bool:
        """Whether its rows should go on the shared list. If all are busy, that gains nothing."""
        if home.stalled or home not in workers:
            return True
        if time.monotonic() < batch.moved_at + batch.patience:
            return False
        # While the shared list has batches, other workers' room will go to those.
        takers = workers if all(each.home for each in self._batches) else [home]
        return any(worker.has_room(self._bulk) for worker in takers)

    def _take_back(self, batch: Batch) -> None:
        self._batches.remove(batch)
        if batch.unclaimed:
            for attempt in [each for each, its in self._batch_of.items() if its is batch]:
                del self._batch_of[attempt]
                self._retries[attempt] = None
                self._router.forget(attempt)

    def _new_batches(self, workers: Sequence[Worker]) -> list[Batch]:
        """The shared list gets a batch for each worker and one more, and homes as many rows."""
        on_the_way = Counter[Worker]()
        for batch in self._batches:
            if batch.home:
                on_the_way[batch.home] += len(batch.unclaimed)
        free_rows = BATCH_ROWS * len(workers) - on_the_way.total()
        free_batches = len(workers) + 1 - sum(not batch.home for batch in self._batches)
        # A burst is spread over the workers rather than handed whole to the first that pops.
        rows = min(BATCH_ROWS, -(-(len(self._retries) + len(self._new)) // len(workers)))
        common = frozenset.intersection(*{worker.abilities for worker in workers})
        fleet: Fleet | None = None
        packers: dict[Worker | None, list[Packer]] = {}
        while self._retries or self._new:
            attempt, home = next(iter(self._retries), None) or self._new.peek(), None
            if not self._router.is_ready(attempt):
                break
            if not attempt.needs <= common:
                self.restricted[attempt] = time.monotonic()
                self._take_turn()
                continue
            if len(workers) > 1 and self._router.may_have_home(attempt):
                fleet = fleet or Fleet(workers, on_the_way)
                home = self._router.choose(attempt, fleet)
            if home and free_rows <= 0:
                break
            own = packers.setdefault(home, [])
            fitted = bool(own) and own[-1].add(attempt)
            if not fitted:
                if not home and len(own) >= free_batches:
                    break
                own.append(Packer(BATCH_ROWS if home else rows))
                own[-1].add(attempt)
            if home and fleet:
                fleet.add_row(home)
                free_rows -= 1
            self._router.send(attempt, home)
            self._take_turn()
        return [self._record(packer, home) for home, own in packers.items() for packer in own]

    def _take_turn(self) -> None:
        if self._retries:
            del self._retries[next(iter(self._retries))]
        else:
            self._new.pop()

    def _record(self, packer: Packer, home: Worker | None) -> Batch:
        name = list_name(home.hello.home_list, self._bulk) if home else self._shared_list
        self._batches.append(batch := packer.pack(self._gateway_address, name))
        self._batch_of |= dict.fromkeys(packer.attempts, batch)
        if home:
            batch.home, batch.moved_at = home, time.monotonic()
            batch.patience = max(each.stays_until for each in packer.attempts) - batch.moved_at
        return batch
