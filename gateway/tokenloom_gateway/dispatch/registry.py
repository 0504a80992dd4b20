"""The live model workers: one for each open stream, with what it last reported."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tokenloom.runtime import features
from tokenloom.runtime.tasks import Signal
from tokenloom.v1.status_pb2 import WorkerLoad
from tokenloom.v1.worker_pb2 import Hello, Openings, Room

STEPS_AHEAD = 32  # The most of a worker's Steps that wait to be read.


@dataclass(eq=False)
class Worker:
    hello: Hello
    claims: dict[int, None] = field(default_factory=dict)  # Oldest first.
    cancels: set[int] = field(default_factory=set)  # To be sent to it.
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    load: WorkerLoad | None = None  # As it last reported.
    room: Room | None = None  # The same.
    room_is_current: bool = False  # It has claimed nothing of this gateway's since.
    routed: set[int] = field(default_factory=set)  # The last restricted attempts sent to it.
    steps_read: int = 0

    @cached_property
    def abilities(self) -> frozenset[str]:
        return features.offered_by(self.hello)

    @property
    def idle(self) -> bool:
        """Whether it is known to hold no row, of this gateway or any other."""
        load = self.load
        return load is not None and not (self.claims or load.running or load.waiting)

    def has_room(self, bulk: bool) -> bool:
        """Whether it is known to pop the shared list."""
        return self.room is not None and not self.room.HasField("bulk" if bulk else "interactive")

    def takes_restricted(self, bulk: bool) -> bool:
        """If it is full, it gets one batch of them at a time, so that they cannot starve."""
        if self.room is None or self.has_room(bulk):
            return self.room is not None
        return self.room_is_current and self.routed.isdisjoint(self.room.waiting)

    def openings(self, bulk: bool) -> Openings | None:
        """What it would start although it is full, if that is known."""
        if self.room is None or self.has_room(bulk) or not self.room_is_current:
            return None
        return self.room.bulk if bulk else self.room.interactive

    def cancel(self, attempt: int) -> None:
        self.cancels.add(attempt)
        self.has_news.set()

    def count_step(self) -> None:
        self.steps_read += 1
        if self.steps_read % (STEPS_AHEAD // 2) == 0:
            self.has_news.set()

    def take_cancels(self) -> set[int]:
        taken, self.cancels = self.cancels, set()
        self.has_news.clear()
        return taken


class Registry:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self.changed = Signal()

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def add(self, worker: Worker) -> None:
        self._workers.append(worker)
        self.changed.notify()

    def discard(self, worker: Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            self.changed.notify()

    def of_model(self, model: str) -> list[Worker]:
        return [worker for worker in self._workers if worker.hello.model == model]

    def of_fingerprint(self, fingerprint: str) -> list[Worker]:
        return [worker for worker in self._workers if worker.hello.fingerprint == fingerprint]
