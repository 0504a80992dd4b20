"""Memory for weights and the KV cache: huge pages where the system has them, claimed on use."""

import contextlib
import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_LINE = 64


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Zeros that take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size].view(dtype).view(shape)


class Arena:
    """Places tensors end to end, so that none wastes the rest of a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = zeros(max(size, _SLAB), dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _LINE :]
        return taken.view(dtype).view(shape)


class Reused:
    """Gives the same memory each time, since fresh pages are slow."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._bytes):
            self._bytes = zeros(size, dtype=torch.uint8)
        return self._bytes[:size].zero_().view(dtype).view(shape)

    def release(self) -> None:
        self._bytes = torch.empty(0)


def keep_freed_memory() -> None:
    """Returns what loading left behind, then has glibc keep what each step frees for the next.

    By default large activations are unmapped when freed and faulted in again page by page.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        libc.malloc_trim(0)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_max, 0)
