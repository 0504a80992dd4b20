"""Gets one fingerprint's unclaimed attempts to its workers: by backlogs, and by offers.

An *offer* is a batch in one worker's own list. It carries rows that are owed a share of a full
worker, or that only some workers can run. Its attempts stay in their backlog until claimed.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from itertools import takewhile

from tokenloom.runtime.queue import Producer, QueueError
from tokenloom_gateway.dispatch.attempts import Attempt
from tokenloom_gateway.dispatch.backlog import Backlog, Batch, Packer
from tokenloom_gateway.dispatch.hedging import Hedger
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.dispatch.routing import Router

_OFFER_TOKENS = 512  # About what a worker prefills before it next reports its room.


class Feeder:
    def __init__(self, fingerprint: str, queue: Producer, gateway_address: str):
        self.router, self.hedger = Router(fingerprint, queue), Hedger()
        self.backlogs = {  # By whether they are bulk.
            bulk: Backlog(fingerprint, bulk, queue, gateway_address, self.router)
            for bulk in (False, True)
        }
        self.changed = asyncio.Event()
        self.last_served = time.monotonic()
        self.refusal: QueueError | None = None  # The queue's latest, since then.
        self._queue = queue
        self._gateway_address = gateway_address
        self._offers: dict[Worker, Batch] = {}  # A worker has at most one at a time.
        self._offer_of: dict[Attempt, Batch] = {}
        # Suspects go out one at a time, so that the one that kills workers fails alone.
        self._suspects: dict[Attempt, None] = {}
        self._on_trial: Attempt | None = None

    def __len__(self) -> int:
        return sum(map(len, self.backlogs.values())) + len(self._suspects)

    @property
    def waits_for_homes(self) -> bool:
        return any(backlog.waits_for_homes for backlog in self.backlogs.values())

    def attempts(self) -> list[Attempt]:
        return [*self.backlogs[False], *self.backlogs[True], *self._suspects]

    def unservable(self, seconds: float) -> list[Attempt]:
        """Those that no worker has been able to run for that long."""
        before, backlogs = time.monotonic() - seconds, self.backlogs.values()
        return [each for b in backlogs for each, at in b.restricted.items() if at < before]

    def add(self, attempt: Attempt, retry: bool = False) -> None:
        if not self:
            self.mark_served()
        if attempt.row.suspect:
            self._suspects[attempt] = None
        else:
            self.backlogs[attempt.job.bulk].add(attempt, retry)
        self.changed.set()

    def mark_served(self) -> None:
        """A worker has joined or is at work, or there is nothing for one to do."""
        self.last_served, self.refusal = time.monotonic(), None

    def end_trial(self, attempt: Attempt) -> None:
        if attempt is self._on_trial:
            self._on_trial = None
            self.changed.set()

    def discard(self, attempt: Attempt) -> None:
        """For an attempt that was claimed or is no longer wanted."""
        if attempt.owner:
            self.mark_served()
        self._suspects.pop(attempt, None)
        self.router.forget(attempt)
        if offer := self._offer_of.pop(attempt, None):
            offer.unclaimed.remove(attempt)
        popped = attempt.owner is not None and not offer
        if self.backlogs[attempt.job.bulk].discard(attempt, popped) or offer:
            self.changed.set()

    async def refill(self, workers: Sequence[Worker]) -> None:
        if self._suspects and not self._on_trial:
            del self._suspects[suspect := next(iter(self._suspects))]
            self._on_trial = suspect
            self.backlogs[suspect.job.bulk].add(suspect, retry=True)
        await self.router.look_up(workers)
        for backlog in self.backlogs.values():
            await backlog.refill(workers)
        if self.router.behind:
            self.changed.set()
        for worker, offer in list(self._offers.items()):
            if not offer.unclaimed or worker not in workers:
                await self._withdraw_offer(worker)
        for bulk, backlog in self.backlogs.items():
            all_full = bool(backlog) and not any(worker.has_room(bulk) for worker in workers)
            for worker in workers if all_full or backlog.restricted else ():
                if worker not in self._offers:
                    await self._make_offer(worker, bulk, all_full)

    async def audit(self) -> None:
        """Gives up an offer that is unclaimed at two audits in a row, to make it again."""
        for worker, offer in list(self._offers.items()):
            if offer.missed:
                await self._withdraw_offer(worker)
            offer.missed = True
        for backlog in self.backlogs.values():
            await backlog.audit()

    async def _make_offer(self, worker: Worker, bulk: bool, all_full: bool) -> None:
        def eligible(attempt: Attempt) -> bool:
            return attempt not in self._offer_of and attempt.needs <= worker.abilities

        def welcome(attempt: Attempt) -> bool:
            return eligible(attempt) and not self.router.belongs_elsewhere(attempt, worker)

        backlog = self.backlogs[bulk]
        if all_full and (openings := worker.openings(bulk)) is not None:
            await self._push(worker, backlog.owed(openings, welcome), Packer(tokens=_OFFER_TOKENS))
        if backlog.restricted and worker not in self._offers and worker.takes_restricted(bulk):
            await self._push(worker, filter(eligible, backlog.restricted), packer := Packer())
            worker.restricted = {attempt.id for attempt in packer.attempts}

    async def _push(self, worker: Worker, wanted: Iterable[Attempt], packer: Packer) -> None:
        if attempts := list(takewhile(packer.add, wanted)):
            self._offers[worker] = offer = packer.pack(self._gateway_address, worker.hello.own_list)
            self._offer_of |= dict.fromkeys(attempts, offer)
            await self._queue.push(offer.list_name, offer.entry)

    async def _withdraw_offer(self, worker: Worker) -> None:
        offer = self._offers.pop(worker)
        for attempt in offer.unclaimed:
            del self._offer_of[attempt]
        await self._queue.remove(offer.list_name, offer.entry)
