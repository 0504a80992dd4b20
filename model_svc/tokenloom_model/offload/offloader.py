"""Stands between an engine and its scheduler, so that cached blocks outlive the KV cache."""

import logging
import threading
import time

from tokenloom.runtime.resources import available_memory
from tokenloom_model.offload.disk import DiskStore, private_folder
from tokenloom_model.offload.host import HostStore
from tokenloom_model.offload.restoring import Restorer
from tokenloom_model.offload.saving import DiskSaver, HostSaver
from tokenloom_model.offload.transfers import Transfers
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.settings import WorkerSettings

# Raise it when a block's bytes come to mean something else in a cache of the same shape.
BLOCK_FORMAT = 1
_HOST_SHARE = 0.25  # Of the memory available, for a GPU's blocks unless a size was asked for.
_SEEK_SECONDS, _WAIT_SECONDS = 0.002, 0.005
# Of the last step's time, what copying blocks may add to the next. Idle, there is this long.
_RESTORING_SHARE, _SAVING_SHARE, _IDLE_SECONDS = 0.5, 0.05, 0.05
_log = logging.getLogger(__name__)


class Offloader:
    def __init__(
        self,
        scheduler: Scheduler,
        transfers: Transfers,
        host: HostStore | None,
        disk: DiskStore | None,
        token_seconds: float,
    ):
        pool, stores = scheduler.blocks, [store for store in (host, disk) if store]
        self._scheduler = scheduler
        self._news = threading.Event()
        self.restorer = Restorer(scheduler, transfers, stores, token_seconds, self._news)
        self._to_host = host and HostSaver(pool, transfers, host, self._news)
        self._to_disk = disk and DiskSaver(pool, transfers, disk, self._news)
        self._last_turn = time.monotonic()
        self._added = False

    @property
    def idle(self) -> bool:
        return all(each.idle for each in (self.restorer, self._to_host, self._to_disk) if each)

    def add(self, row: Row) -> None:
        in_pool, self._added = self.restorer.add(row), True
        if self._to_disk and not row.bulk:
            self._to_disk.keep(in_pool)

    def take_turn(self) -> None:
        """Call it before each plan. With no row to run, it waits a moment for its threads."""
        if (unhurried := self._scheduler.idle) and not self.idle:
            self._news.wait(_WAIT_SECONDS)
        self._news.clear()
        now = time.monotonic()
        step = min(now - self._last_turn, 1.0)
        seek_until, self._added = now + _SEEK_SECONDS * self._added, False
        seconds = _IDLE_SECONDS if unhurried else _SEEK_SECONDS + step * _RESTORING_SHARE
        self.restorer.take_turn(seek_until, now + seconds)
        if self._to_disk:
            seconds = _IDLE_SECONDS if self._scheduler.idle else step * _SAVING_SHARE
            self._to_disk.take_turn(time.monotonic() + seconds)
        self._last_turn = time.monotonic()

    def close(self, seconds: float) -> None:
        """Writes what it can in that time, once all rows have been removed."""
        deadline = time.monotonic() + seconds
        for _ in range(2):  # One turn ends the loads, and the next frees their blocks.
            self.restorer.take_turn(0.0, 0.0)
        while self._to_disk and not self._to_disk.idle and time.monotonic() < deadline:
            self._news.clear()
            self._to_disk.take_turn(deadline)
            self._news.wait(_WAIT_SECONDS)


def open_offloader(
    settings: WorkerSettings,
    scheduler: Scheduler,
    runner: Runner,
    fingerprint: str,
    token_seconds: float,
) -> Offloader | None:
    """Raises FatalError."""
    host_bytes, folder = (settings.prefix_cache_host_mib or 0) << 20, settings.prefix_cache_dir
    if settings.prefix_cache_host_mib is None and folder and runner.overlaps:
        host_bytes = int(available_memory() * _HOST_SHARE)
    if not (host_bytes or folder):
        return None
    transfers, layout = Transfers(runner.stores), scheduler.layout
    host = HostStore(host_bytes // transfers.block_bytes) if host_bytes else None
    disk = None
    if folder:
        form = BLOCK_FORMAT, transfers.form, layout.groups, layout.slots, layout.state_blocks
        limit = settings.prefix_cache_disk_mib << 20
        namespace = repr((fingerprint, *form))
        disk = DiskStore(private_folder(folder), limit, namespace, transfers.block_bytes)
        tokens = scheduler.tokens_in(limit // transfers.block_bytes)
        _log.info("Keeping up to %d tokens of cached prefixes in %s", tokens, folder)
    return Offloader(scheduler, transfers, host, disk, token_seconds)
