"""The live model workers: one for each open stream, with what it last reported."""

import asyncio
import copy
import zlib
from collections.abc import Iterator, Sequence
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
    restricted: set[int] = field(default_factory=set)  # The last such attempts sent to it.
    silent: bool = False  # It has missed its heartbeats.
    steps_read: int = 0
    _others_rows: int = 0  # Of other gateways, as it last reported.

    @cached_property
    def abilities(self) -> frozenset[str]:
        return features.offered_by(self.hello)

    @cached_property
    def kind(self) -> bytes:
        """All that it announced, but for what is its alone."""
        common = copy.deepcopy(self.hello)
        for name in ("own_list", "home_list", "prefill_token_seconds"):
            common.ClearField(name)
        return common.SerializeToString(deterministic=True)

    @cached_property
    def tag(self) -> int:
        """What every gateway knows it by."""
        return zlib.crc32(self.hello.home_list.encode())

    @property
    def rows(self) -> int:
        return len(self.claims) + self._others_rows

    @property
    def stalled(self) -> bool:
        return self.silent or (self.room is not None and self.room.stalled)

    @property
    def can_be_home(self) -> bool:
        return bool(self.hello.home_list) and not self.stalled

    def note_load(self, load: WorkerLoad) -> None:
        self.load, self._others_rows = load, max(0, load.running + load.waiting - len(self.claims))

    @property
    def idle(self) -> bool:
        """Whether it is known to hold no row, of this gateway or any other."""
        load = self.load
        return load is not None and not (self.claims or load.running or load.waiting)

    def has_room(self, bulk: bool) -> bool:
        """Whether it is known to pop the shared list."""
        if self.room is None or self.stalled:
            return False
        return not self.room.HasField("bulk" if bulk else "interactive")

    def takes_restricted(self, bulk: bool) -> bool:
        """If it is full, it gets one batch of them at a time, so that they cannot starve."""
        if self.room is None or self.stalled:
            return False
        waiting = self.room.waiting
        return self.has_room(bulk) or (self.room_is_current and self.restricted.isdisjoint(waiting))

    def openings(self, bulk: bool) -> Openings | None:
        """What it would start although it is full, if that is known."""
        if self.room is None or self.has_room(bulk) or self.stalled or not self.room_is_current:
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
        # Replaced rather than changed, so that a caller may keep one while it waits.
        self._workers: tuple[Worker, ...] = ()
        self._of_model: dict[str, tuple[Worker, ...]] = {}
        self._of_fingerprint: dict[str, tuple[Worker, ...]] = {}
        self._of_adapter: dict[str, tuple[Worker, ...]] = {}
        self._kinds: dict[str, dict[bytes, Worker]] = {}
        self.changed = Signal()

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    def add(self, worker: Worker) -> None:
        self._index((*self._workers, worker), worker.hello)

    def discard(self, worker: Worker) -> None:
        if worker in self._workers:
            self._index(tuple(each for each in self._workers if each is not worker), worker.hello)

    def of_model(self, model: str) -> Sequence[Worker]:
        return self._of_model.get(model, ())

    def of_adapter(self, name: str) -> Sequence[Worker]:
        return self._of_adapter.get(name, ())

    def adapters(self) -> dict[str, str]:
        """Each one's model, by its name."""
        return {name: own[0].hello.model for name, own in self._of_adapter.items() if own}

    def of_fingerprint(self, fingerprint: str) -> Sequence[Worker]:
        return self._of_fingerprint.get(fingerprint, ())

    def models(self) -> list[str]:
        return [model for model, workers in self._of_model.copy().items() if workers]

    def kinds_of(self, fingerprint: str) -> Sequence[Worker]:
        """One of each set of its workers that accept the same rows. A large fleet has few."""
        return tuple(self._kinds.get(fingerprint, {}).values())

    def _index(self, workers: tuple[Worker, ...], changed: Hello) -> None:
        model, fingerprint = changed.model, changed.fingerprint
        self._workers = workers
        self._of_model[model] = tuple(w for w in workers if w.hello.model == model)
        for name in changed.adapters:
            self._of_adapter[name] = tuple(w for w in workers if name in w.hello.adapters)
        own = tuple(w for w in workers if w.hello.fingerprint == fingerprint)
        self._of_fingerprint[fingerprint] = own
        self._kinds[fingerprint] = {worker.kind: worker for worker in own}
        self.changed.notify()
