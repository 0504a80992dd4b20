"""Memory for weights and the KV cache: huge pages where the system has them, claimed on use."""

import contextlib
import ctypes
import math
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB_FLOATS = 64 << 20


def zeros(*shape: int) -> Tensor:
    """Float32 zeros that take no memory until they are written."""
    count = math.prod(shape)
    region = mmap.mmap(-1, count * 4 + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
            region.madvise(mmap.MADV_HUGEPAGE)
    floats = torch.frombuffer(region, dtype=torch.float32)
    start = -floats.data_ptr() % _HUGE_PAGE // 4
    return floats[start : start + count].view(shape)


class Arena:
    """Places tensors end to end, so that none wastes the rest of a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0)

    def zeros(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if count > len(self._free):
            self._free = zeros(max(count, _SLAB_FLOATS))
        taken, self._free = self._free[:count], self._free[count:]
        return taken.view(shape)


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
