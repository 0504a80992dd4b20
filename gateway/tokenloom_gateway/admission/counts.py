"""Counts that hold for a whole gateway, however many processes it has."""

import mmap
import os
from collections.abc import MutableSequence
from typing import cast

_CELL_BYTES = 8


class Count:
    """Each process writes a cell of its own, so none waits for another, even one that is frozen.

    Add first, and take it back if the total is too high: then no race lets a limit be passed.
    """

    def __init__(self, cells: MutableSequence[int] | None = None, own: int = 0):
        self._cells, self._own = cells or [0], own

    @property
    def total(self) -> int:
        return sum(self._cells)

    def add(self, amount: int) -> int:
        """Returns the total."""
        self._cells[self._own] += amount
        return sum(self._cells)


class SharedCounts:
    """A table in a file that has no name. Each process must take its counts in the same order."""

    def __init__(self, descriptor: int, processes: int, own: int):
        self.descriptor = descriptor
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._counts, self.own = len(self._cells) // processes, own
        self._taken = 0

    @classmethod
    def create(cls, processes: int, counts: int) -> "SharedCounts":
        descriptor = os.memfd_create("tokenloom-counts")
        os.ftruncate(descriptor, processes * counts * _CELL_BYTES)
        return cls(descriptor, processes, own=0)

    def take(self) -> Count:
        assert self._taken < self._counts
        cells, self._taken = self._cells[self._taken :: self._counts], self._taken + 1
        return Count(cast(MutableSequence[int], cells), self.own)

    def clear(self, process: int) -> None:
        """For one that has died, and so holds nothing."""
        size = self._counts * _CELL_BYTES
        self._cells.cast("B")[process * size : (process + 1) * size] = bytes(size)
