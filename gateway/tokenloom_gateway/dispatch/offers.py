"""Sends a full worker the rows that are owed a share of it, through a list of its own.

An offer is only a copy. The attempt keeps its place in line, and the first claim wins.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from tokenloom.runtime.queue import Producer
from tokenloom_gateway.dispatch.attempts import Attempt
from tokenloom_gateway.dispatch.batches import Packer, Pushed
from tokenloom_gateway.dispatch.flows import Flows
from tokenloom_gateway.dispatch.registry import Worker

_OFFER_TOKENS = 512  # About what a worker reads before it says again what it can take.


class Offers:
    """A worker has at most one at a time."""

    def __init__(self, queue: Producer, gateway_address: str):
        self._queue = queue
        self._gateway_address = gateway_address
        self._open: dict[Worker, Pushed] = {}
        self._offer_of: dict[Attempt, Pushed] = {}

    def discard(self, attempt: Attempt) -> bool:
        """Returns whether it was on offer."""
        if offer := self._offer_of.pop(attempt, None):
            offer.unclaimed.remove(attempt)
        return offer is not None

    async def refill(self, workers: Sequence[Worker], flows: Mapping[bool, Flows]) -> None:
        """Takes the flows by whether they are bulk. None is offered while any worker has room."""
        for worker, offer in list(self._open.items()):
            if not offer.unclaimed or worker not in workers:
                await self._withdraw(worker)
        for bulk, waiting in flows.items():
            if not any(worker.has_room(bulk) for worker in workers):
                for worker in workers:
                    await self._offer(worker, waiting, bulk)

    async def audit(self) -> None:
        """Gives up an offer that is unclaimed twice running, so that it can be made again."""
        for worker, offer in list(self._open.items()):
            if offer.missed:
                await self._withdraw(worker)
            offer.missed = True

    async def _offer(self, worker: Worker, waiting: Flows, bulk: bool) -> None:
        if worker in self._open or (openings := worker.openings(bulk)) is None:
            return
        packer = Packer(tokens=_OFFER_TOKENS)
        if attempts := list(takewhile(packer.add, waiting.welcome(openings, self._offer_of))):
            self._open[worker] = offer = packer.pack(self._gateway_address)
            self._offer_of |= dict.fromkeys(attempts, offer)
            await self._queue.push(worker.hello.own_list, offer.entry)

    async def _withdraw(self, worker: Worker) -> None:
        offer = self._open.pop(worker)
        for attempt in list(offer.unclaimed):
            self.discard(attempt)
        await self._queue.remove(worker.hello.own_list, offer.entry)
