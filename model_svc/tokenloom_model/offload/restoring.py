"""Reads a new row's prefix back into the KV cache, while the row waits and other rows run."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Sequence as Many

from torch import Tensor

from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.offload.disk import DiskStore
from tokenloom_model.offload.host import HostStore
from tokenloom_model.offload.transfers import Transfers
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.scheduler import Scheduler

Stores = Many[HostStore | DiskStore]  # The fastest first.

LEAST_TOKENS = 2 * BLOCK_SIZE
# Once reading has cost this much more than computing would have, it is left off for a while.
_MOST_LOSS_SECONDS, _REST_SECONDS = 1.0, 30.0
_log = logging.getLogger(__name__)


class _Load:
    """One prefix on its way. `read` runs on a thread of its own."""

    def __init__(self, row: Row, have: int, most_staged: int):
        self.leader, self.rows = row, {row: None}  # The others begin as it does.
        self.have = have  # Tokens that the pool had.
        self.blocks: list[int] = []  # Held, so that the last to come cannot evict the first.
        # In order. With no copy, the pool has the block.
        self.arrived: queue.Queue[tuple[bytes, Tensor | None]] = queue.Queue(most_staged)
        self.tokens = 0.0  # That what has been read so far is worth.
        self.sought = threading.Event()  # It is known how much there is to read.
        self.ended = self.dropped = False
        self._time: tuple[float, float | None] = 0.0, time.monotonic()  # Spent, and busy since.

    @property
    def seconds(self) -> float:
        """Spent reading, and not waiting for the engine."""
        spent, since = self._time
        return spent + (time.monotonic() - since if since else 0.0)

    def read(
        self,
        sequence: Sequence,
        pool: BlockPool,
        stores: Stores,
        transfers: Transfers,
        news: threading.Event,
    ) -> None:
        try:
            end, keys = sequence.longest_prefix(
                lambda key: pool.has(key) or any(store.has(key) for store in stores)
            )
            if end - self.have < LEAST_TOKENS:
                return
            self.sought.set()
            wanted = {key for key in keys if not pool.has(key)}
            for key in keys:
                staged = None
                if key in wanted:
                    found = (data for store in stores if (data := store.read(key)) is not None)
                    if (data := next(found, None)) is None:
                        return
                    staged = transfers.upload(data)
                    self.tokens += (end - self.have) / len(wanted)
                self._hand_over(key, staged)
                news.set()
                if self.dropped:
                    return
        except Exception:
            _log.exception("A cached prefix could not be read")
        finally:
            self._time, self.ended = (self.seconds, None), True
            self.sought.set()
            news.set()

    def _hand_over(self, key: bytes, staged: Tensor | None) -> None:
        self._time = self.seconds, None
        while not self.dropped:
            with contextlib.suppress(queue.Full):
                self.arrived.put((key, staged), timeout=0.1)
                break
        self._time = self.seconds, time.monotonic()


class _Breaker:
    """Stops the reading of prefixes for a while, once it has cost more than computing them."""

    def __init__(self, token_seconds: float):
        self._token_seconds = token_seconds
        self._loss = self._open_until = 0.0
        self._stuck: _Load | None = None

    @property
    def open(self) -> bool:
        return time.monotonic() < self._open_until or bool(self._stuck and not self._stuck.ended)

    def trips_on(self, load: _Load) -> bool:
        if tripped := self._loss_with(load) > _MOST_LOSS_SECONDS:
            _log.warning("Reading cached prefixes is slower than computing them; pausing")
            self._open_until, self._stuck, self._loss = time.monotonic() + _REST_SECONDS, load, 0.0
        return tripped

    def count(self, finished: _Load) -> None:
        if finished.tokens and finished is not self._stuck:
            self._loss = max(self._loss_with(finished), 0.0)

    def _loss_with(self, load: _Load) -> float:
        return self._loss + load.seconds - load.tokens * self._token_seconds


class Restorer:
    def __init__(
        self,
        scheduler: Scheduler,
        transfers: Transfers,
        stores: Stores,
        token_seconds: float,
        news: threading.Event,
    ):
        """`token_seconds` is what computing a prompt's token takes."""
        self.restored_tokens = 0
        self._scheduler, self._pool = scheduler, scheduler.blocks
        self._transfers, self._stores = transfers, stores
        self._breaker = _Breaker(token_seconds)
        self._news = news
        self._loads: dict[bytes, _Load] = {}  # By the first block that the pool lacks.
        self._held: list[int] = []  # Of finished loads, until their rows have been planned once.

    @property
    def idle(self) -> bool:
        return not (self._loads or self._held)

    @property
    def pending(self) -> int:
        """Tokens that the waiting rows may still have to compute."""
        return sum(row.pending - load.have for load in self._loads.values() for row in load.rows)

    def add(self, row: Row) -> list[bytes]:
        """Schedules the row, now or once its prefix is read. Returns what of that the pool has."""
        self._scheduler.lay_out(row)
        sequence = row.sequences[0]
        have, keys = sequence.longest_prefix(self._pool.has)
        if sequence.reusable_tokens - have < LEAST_TOKENS or self._breaker.open:
            self._scheduler.add(row)
        elif load := self._loads.get(first := sequence.key(have // BLOCK_SIZE)):
            load.rows[row] = None
        else:
            load = self._loads[first] = _Load(row, have, self._transfers.most_staged)
            details = sequence.detached(), self._pool, self._stores, self._transfers, self._news
            threading.Thread(target=load.read, args=details, name="restore", daemon=True).start()
        return keys

    def remove(self, row: Row) -> None:
        for load in self._loads.values():
            load.rows.pop(row, None)

    def take_turn(self, seek_until: float, until: float) -> None:
        """Call it before each plan. It waits briefly for look-ups, so a miss costs no step."""
        self._pool.release(self._held)
        self._held = []
        for first, load in list(self._loads.items()):
            load.sought.wait(max(0.0, seek_until - time.monotonic()))
            ended = load.ended
            fits = self._install(load, until)
            too_slow = self._breaker.trips_on(load)
            if too_slow or not (fits and load.rows) or (ended and load.arrived.empty()):
                self._breaker.count(load)
                self._finish(self._loads.pop(first), fits and load.tokens > 0)

    def _install(self, load: _Load, until: float) -> bool:
        """Returns whether there was room, beyond what the rows that have started will need."""
        owner, spare = load.leader.cache_owner, self._scheduler.spare_blocks
        while not load.arrived.empty():
            key, staged = load.arrived.get()
            block = self._pool.find(key)
            spare -= not self._pool.references(block)
            if spare < 0:
                return False
            if block is not None:
                self._pool.share([block], owner)
            elif staged is not None:
                self._transfers.copy_in(block := self._pool.take(), staged)
                self._pool.publish(block, key, owner)
            else:
                return False
            load.blocks.append(block)
            if time.monotonic() > until:
                self._news.set()
                break
        return True

    def _finish(self, load: _Load, gained: bool) -> None:
        """If it `gained` the leader anything, the other rows may have more of their own."""
        load.dropped = True
        self._held += load.blocks
        if load.blocks:
            have, _ = load.leader.sequences[0].longest_prefix(self._pool.has)
            self.restored_tokens += max(0, have - load.have)
        for row in load.rows:
            if row is load.leader or not gained:
                self._scheduler.add(row)
            else:
                self.add(row)
