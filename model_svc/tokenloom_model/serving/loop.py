"""Steps the engine on one thread while another feeds it. The engine never waits on the network."""

import threading
import time
from collections.abc import Callable, Iterable

from tokenloom_model.engine import Engine
from tokenloom_model.scheduling.rows import Event, Row
from tokenloom_model.serving.headroom import Headroom

HEARTBEAT_SECONDS = 0.5


class EngineLoop:
    def __init__(self, engine: Engine):
        self.waiting: frozenset[Row] = frozenset()  # The rows that lack blocks or a place.
        self._engine = engine
        self._changed = threading.Condition()
        self._added: list[Row] = []
        self._added_tokens = 0  # Of interactive rows.
        self._removed: list[Row] = []
        self._scheduler_has_room = self._scheduler_has_bulk_room = True
        self._error: BaseException | None = None

    @property
    def has_room(self) -> bool:
        """Whether an interactive row added now could start in the next step."""
        with self._changed:
            budget = self._engine.scheduler.step_tokens
            return self._scheduler_has_room and self._added_tokens < budget

    @property
    def has_bulk_room(self) -> bool:
        with self._changed:
            return self._scheduler_has_bulk_room and not any(row.bulk for row in self._added)

    def add(self, rows: list[Row]) -> None:
        with self._changed:
            self._added += rows
            self._added_tokens += sum(row.pending for row in rows if not row.bulk)
            self._changed.notify()

    def remove(self, rows: Iterable[Row]) -> None:
        with self._changed:
            self._removed += rows
            self._changed.notify()

    def fail(self, error: BaseException) -> None:
        """Makes `run` raise the error."""
        with self._changed:
            self._error = error
            self._changed.notify()

    def run(self, publish: Callable[[list[Event]], None]) -> None:
        """Calls `publish` after every step, and once a heartbeat when there is none to run."""
        scheduler = self._engine.scheduler
        overlaps = self._engine.runner.overlaps
        headroom = Headroom()
        while True:
            with self._changed:
                if self._engine.idle and not (self._added or self._error):
                    self._changed.wait(HEARTBEAT_SECONDS)
                for row in self._added:
                    self._engine.add(row)
                for row in self._removed:
                    self._engine.remove(row)
                if self._added or self._removed:
                    self._added, self._added_tokens, self._removed = [], 0, []
                    self._note_room()
                if self._error:
                    raise self._error
            scheduler.blocks.now = time.monotonic()
            # A device's cache is all claimed at the start.
            scheduler.blocks.may_grow = overlaps or headroom.ample(scheduler.blocks.now)
            events = self._engine.step()
            self._note_room()
            publish(events)

    def _note_room(self) -> None:
        """For the other thread, which may not look into the scheduler."""
        scheduler = self._engine.scheduler
        restored = self._engine.restoring < scheduler.step_tokens
        self._scheduler_has_room = restored and scheduler.has_room
        self._scheduler_has_bulk_room = restored and scheduler.has_bulk_room
        self.waiting = scheduler.waiting
