"""Memory for weights and the KV cache: huge pages where the system has them, claimed on use."""

import ctypes
import math

import torch
from torch import Tensor

from tokenloom_model.backends.cpu import pages

_SLAB = 256 << 20
_LINE = 64


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Zeros that take no memory until they are written."""
    size = math.prod(shape) * dtype.itemsize
    return _bytes_of(pages.new_region(max(size, 1)))[:size].view(dtype).view(shape)


def _bytes_of(region: memoryview) -> Tensor:
    return torch.frombuffer(region, dtype=torch.uint8)


class Arena:
    """Places tensors end to end, so that none wastes the rest of a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if claimed := pages.for_weights.take():
            self._free = _bytes_of(claimed)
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
    pages.for_weights.take()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        libc.malloc_trim(0)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_max, 0)
