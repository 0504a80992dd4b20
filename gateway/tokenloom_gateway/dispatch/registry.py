"""The model workers that live. The open streams are the whole registry."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenloom.runtime.tasks import Signal
from tokenloom.v1.worker_pb2 import Hello


@dataclass(eq=False)
class Worker:
    hello: Hello
    claims: set[int] = field(default_factory=set)
    cancels: asyncio.Queue[int] = field(default_factory=asyncio.Queue)  # To be sent to it.


class Registry:
    def __init__(self) -> None:
        self._workers: list[Worker] = []
        self.changed = Signal()

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def add(self, worker: Worker) -> None:
        self._workers.append(worker)
        self.changed.notify()

    def remove(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self.changed.notify()

    def of_model(self, model: str) -> list[Worker]:
        return [worker for worker in self._workers if worker.hello.model == model]

    def of_fingerprint(self, fingerprint: str) -> list[Worker]:
        return [worker for worker in self._workers if worker.hello.fingerprint == fingerprint]
