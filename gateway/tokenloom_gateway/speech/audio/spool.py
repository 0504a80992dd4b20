"""Disk for audio that waits its turn, with one bound on all of it, and a thread to use it on."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Self, TypeVar, TypeVarTuple, cast

from tokenloom.runtime.errors import fatal_os_errors, invalid, overloaded
from tokenloom_gateway.admission.counts import Count
from tokenloom_gateway.admission.limits import Allowance, Take

_IN_MEMORY_BYTES = 1 << 20  # A clip takes no file descriptor, and no more memory than a window.
T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Spool:
    def __init__(self, folder: Path | None, capacity: int, used: Count | None = None):
        self.capacity = capacity
        self.room = Allowance(capacity, "bytes of disk for audio in use", used)
        self._folder = str(folder) if folder else None
        if folder:  # Without one, a gateway for text runs where nothing can be written.
            with fatal_os_errors(f"spool audio in {folder}"):
                tempfile.TemporaryFile(dir=folder).close()

    def open(self) -> BinaryIO:
        """The file has no name, so nothing is left however the process ends."""
        return cast(BinaryIO, tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=self._folder))


class SpoolFile:
    """Its methods block, and are for one thread at a time."""

    def __init__(self, spool: Spool, take: Take, contents: str):
        """`take` is of a claim on the spool's room."""
        self._take = take
        self.size = 0
        self._spool = spool
        self._contents = contents
        self._file = spool.open()

    def append(self, data: bytes) -> None:
        # A call has two files, its upload and its samples, so one that is alone always fits.
        if self.size + len(data) > (limit := self._spool.capacity // 2):
            raise invalid(
                f"{self._contents} is over {limit / 2**20:g} MiB, "
                "which is half of the gateway's --spool-mib"
            )
        self._take(len(data))
        self.size += len(data)
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise overloaded(f"the gateway cannot spool audio: {error.strerror}") from error

    def at(self, offset: int) -> BinaryIO:
        """For reading, once all has been appended."""
        self._file.seek(offset)
        return self._file

    def read(self, offset: int, count: int) -> bytes:
        return self.at(offset).read(count)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It tries again to write what the disk had no room for.
            self._file.close()
        self._take(-self.size)
        self.size = 0


class CallThread:
    """Runs things in order, so clean-up waits for a step that a cancelled call left running."""

    def __init__(self) -> None:
        self.clean_up = contextlib.ExitStack()
        self._executor = ThreadPoolExecutor(1, "audio")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.submit(self.clean_up.close)
        self._executor.shutdown(wait=False)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.wrap_future(self._executor.submit(work, *arguments))
