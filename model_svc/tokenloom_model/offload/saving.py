"""Writes blocks to disk as they are computed, and to the host's memory as they are evicted.

The disk gets them at once because a worker that is killed has no later chance.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.offload.disk import Bytes, DiskStore
from tokenloom_model.offload.host import HostStore
from tokenloom_model.offload.transfers import Transfers

# A block in use is marked so on disk again after this long, or once this share of the disk has
# been written or marked since. Otherwise the prefix that is used most would look the oldest.
_TOUCH_SECONDS, _TOUCH_SHARE = 5.0, 0.25
_log = logging.getLogger(__name__)


class _Background:
    """A thread that does jobs in order. It does not hold up an exit, since a disk may hang."""

    def __init__(self, name: str, news: threading.Event):
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        self._news = news
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def __len__(self) -> int:
        return self._jobs.unfinished_tasks

    def add(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception:
                _log.exception("A cached block could not be saved")
            self._jobs.task_done()
            self._news.set()


class DiskSaver:
    """Blocks that wait their turn stay in the pool, and are passed over if it evicts them first."""

    def __init__(
        self, pool: BlockPool, transfers: Transfers, disk: DiskStore, news: threading.Event
    ):
        self._pool, self._transfers, self._disk = pool, transfers, disk
        self._thread = _Background("disk cache", news)
        self._wanted: deque[bytes] = deque(maxlen=pool.size)
        self._missing: deque[bytes] = deque(maxlen=pool.size)  # From the disk. The thread adds.
        self._touched: set[bytes] = set()
        self._touched_since = time.monotonic()
        pool.on_kept = self._wanted.append

    @property
    def idle(self) -> bool:
        return not (self._wanted or self._thread or self._missing)

    def keep(self, keys: Iterable[bytes]) -> None:
        """For blocks in use again, so that a prefix which never leaves memory stays on disk too."""
        late = time.monotonic() > self._touched_since + _TOUCH_SECONDS
        if late or len(self._touched) > self._disk.capacity * _TOUCH_SHARE:
            self._touched, self._touched_since = set(), time.monotonic()
        self._wanted.extend(key for key in keys if key not in self._touched)

    def take_turn(self, until: float) -> None:
        """Call it when every block that the pool names is computed, or queued on the device."""
        if self._wanted and len(self._thread) < self._transfers.most_staged:
            if len(self._touched) > self._pool.size:
                self._touched.clear()
            self._touched.update(self._wanted)
            self._thread.add(partial(self._find_missing, list(dict.fromkeys(self._wanted))))
            self._wanted.clear()
        while self._missing and len(self._thread) < self._transfers.most_staged:
            if (block := self._pool.find(key := self._missing.popleft())) is not None:
                self._thread.add(partial(_save, self._disk, key, self._transfers.copy_out(block)))
                if time.monotonic() > until:
                    break

    def _find_missing(self, keys: list[bytes]) -> None:
        """Marks a prefix from its end, since its start is of use alone and must go last."""
        self._missing.extend([key for key in reversed(keys) if not self._disk.touch(key)][::-1])


class HostSaver:
    def __init__(
        self, pool: BlockPool, transfers: Transfers, host: HostStore, news: threading.Event
    ):
        self._transfers, self._host = transfers, host
        self._thread = _Background("host cache", news)
        pool.on_evicted = self._spill

    @property
    def idle(self) -> bool:
        return not self._thread

    def _spill(self, block: int, key: bytes) -> None:
        if self._host.read(key) is None and len(self._thread) < self._transfers.most_staged:
            self._thread.add(partial(_save, self._host, key, self._transfers.copy_out(block)))


def _save(store: DiskStore | HostStore, key: bytes, download: Callable[[], Bytes]) -> None:
    store.write(key, download())
