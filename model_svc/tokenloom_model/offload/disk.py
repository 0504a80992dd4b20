"""Blocks as files, in a folder that any number of workers share and that stays within a size.

A file is a block's bytes and a checksum of them and of its name. Nothing is synced, since a file
that a crash has left in part fails the check. The file `usage` counts the bytes of all the others,
and is the lock under which room is made. The files that were used longest ago go first.
"""

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import secrets
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.runtime.errors import FatalError, fatal_os_errors

Bytes = NDArray[np.uint8]

_CHECK_BYTES, _PAGE = 16, 4096
_KEPT_SHARE = 0.9  # Making room reads the whole folder, so it makes plenty.
_RETRY_SECONDS = _LOCK_SECONDS = 10.0
_log = logging.getLogger(__name__)


def private_folder(parent: Path) -> Path:
    """This user's own, inside the one that was given. Raises FatalError."""
    folder = parent / f"tokenloom-{os.geteuid()}"
    with fatal_os_errors(f"use --prefix-cache-dir {parent}"):
        if parent.exists() and not parent.is_dir():
            raise FatalError(f"--prefix-cache-dir {parent} is not a folder")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise FatalError(
                f"{folder} is a link or belongs to another user, so it cannot be trusted with "
                "cached prompts; remove it, or give another --prefix-cache-dir"
            )
        folder.chmod(0o700)  # Kubernetes opens a volume's files to the pod's group.
    return folder


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


@dataclass
class _Usage:
    bytes: int | None  # None: the count is missing or damaged.


def _lock(file: IO[bytes]) -> None:
    """Gives up in the end, since a worker may freeze while it holds the lock."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.001)
    raise OSError(errno.EWOULDBLOCK, "another worker has held its lock too long")


class DiskStore:
    """Any thread may read, and one may write. No failure of the disk is raised."""

    def __init__(self, folder: Path, limit: int, namespace: str, block_bytes: int):
        """Only stores with one `namespace` see one another's blocks. All count toward `limit`."""
        self._folder = folder
        self._limit = limit
        self._secret = hashlib.sha256(namespace.encode()).digest()
        self._block_bytes = block_bytes
        self._file_bytes = block_bytes + _CHECK_BYTES
        self._failed_at: float | None = None
        self.capacity = limit // _on_disk(self._file_bytes)  # In blocks.
        if _on_disk(self._file_bytes) > limit * (1 - _KEPT_SHARE):
            raise FatalError(
                f"--prefix-cache-disk-mib {limit >> 20} holds fewer than ten of this model's "
                f"blocks, of {block_bytes / 2**20:.2f} MiB each; raise it"
            )

    def has(self, key: bytes) -> bool:
        return os.access(self._path(key), os.F_OK)

    def touch(self, key: bytes) -> bool:
        """Counts the block as used now. Returns whether it is there."""
        try:
            os.utime(self._path(key))
        except OSError:
            return False
        return True

    def read(self, key: bytes) -> Bytes | None:
        path, data = self._path(key), np.empty(self._file_bytes, np.uint8)
        block, check = data[: self._block_bytes], data[self._block_bytes :]
        try:
            with open(path, "rb") as file:
                if file.readinto(data.data) == len(data) and bytes(check) == _check(path, block):
                    return block
            problem = "it is damaged"
        except FileNotFoundError:
            return None
        except OSError as error:
            problem = str(error.strerror)
        _log.warning("Dropping the cached block %s: %s", path, problem)
        with contextlib.suppress(OSError):
            os.unlink(path)
        return None

    def write(self, key: bytes, block: Bytes) -> None:
        if self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return
        path = self._path(key)
        draft = f"{path}.{secrets.token_hex(4)}"
        try:
            self._reserve(draft)
            with open(draft, "r+b") as file:
                file.write(block.data)
                file.write(_check(path, block))
            os.replace(draft, path)
            self._failed_at = None
        except OSError as error:
            if self._failed_at is None:
                _log.warning("Cannot write cached blocks to %s: %s", self._folder, error.strerror)
            self._failed_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.unlink(draft)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                with contextlib.suppress(OSError), self._usage() as usage:
                    usage.bytes = self._make_room()

    def _path(self, key: bytes) -> str:
        name = hashlib.blake2b(key, key=self._secret, digest_size=16).hexdigest()
        return f"{self._folder}/{name[:2]}/{name}"

    def _reserve(self, draft: str) -> None:
        """The file has its full size before the lock is let go, so that any count includes it."""
        if not os.path.isdir(os.path.dirname(draft)):
            try:
                private_folder(self._folder.parent)  # Someone may have cleared the cache.
            except FatalError as error:
                raise OSError(errno.EACCES, str(error)) from error
            os.makedirs(os.path.dirname(draft), 0o700, exist_ok=True)
        with self._usage() as usage:
            if usage.bytes is None or usage.bytes > self._limit - _on_disk(self._file_bytes):
                usage.bytes = self._make_room(int(self._limit * _KEPT_SHARE))
            with open(draft, "wb", opener=_private) as file:
                file.truncate(self._file_bytes)
            usage.bytes += _on_disk(self._file_bytes)

    @contextlib.contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Holds the lock, and saves the count as the block leaves it."""
        with open(self._folder / "usage", "r+b", buffering=0, opener=_private) as file:
            _lock(file)
            saved = file.read(16)  # The count, twice.
            count = int.from_bytes(saved[:8]) if saved[:8] == saved[8:] else 0
            yield (usage := _Usage(count or None))
            os.pwrite(file.fileno(), (usage.bytes or 0).to_bytes(8) * 2, 0)

    def _make_room(self, kept: int | None = None) -> int:
        """Leaves at most so many bytes, or else most of what is there. Returns how many."""
        files = []
        for shard in self._folder.glob("[0-9a-f][0-9a-f]"):
            for entry in list(os.scandir(shard)):
                with contextlib.suppress(FileNotFoundError):
                    found = entry.stat(follow_symlinks=False)
                    files.append((found.st_mtime_ns, _on_disk(found.st_size), entry.path))
        used = sum(size for _, size, _ in files)
        kept = int(used * _KEPT_SHARE) if kept is None else kept
        for _, size, path in sorted(files):
            if used <= kept:
                break
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
            used -= size
        return used


def _on_disk(size: int) -> int:
    return size + -size % _PAGE


def _check(path: str, block: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(block.data, seed=int(path[-16:], 16))
