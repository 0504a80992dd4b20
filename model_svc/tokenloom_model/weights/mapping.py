"""A file of weights in memory, of which only the parts in use stay there."""

import contextlib
import mmap
import sys
import warnings
import weakref
from typing import IO

import torch
from torch import Tensor

_POPULATE_READ = 22  # From Linux's mman.h. It is quicker than a fault for every few pages.


class MappedFile:
    """One mapping serves all its tensors, since a model of experts has tens of thousands."""

    def __init__(self, file: IO[bytes]):
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def view(self, start: int, size: int) -> Tensor:
        """Bytes that must not be written. Their pages leave memory with the last view of them."""
        if not size:
            return torch.empty(0, dtype=torch.uint8)
        lead = start % mmap.PAGESIZE
        pages = start - lead, lead + size
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # A kernel before 5.14 refuses the advice.
                self._mapping.madvise(_POPULATE_READ, *pages)
        part = memoryview(self._mapping)[start : start + size]
        weakref.finalize(part, self._mapping.madvise, mmap.MADV_DONTNEED, *pages).atexit = False
        with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors.
            return torch.frombuffer(part, dtype=torch.uint8)
