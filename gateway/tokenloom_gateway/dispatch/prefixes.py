"""Names prefixes of a prompt, and keeps the fleet's directory of which worker last ran each.

A *mark* is a hash of a prompt's tokens up to the end of some block. The directory is a table of
fixed size in the queue, in which a newer mark overwrites any older one that has its slot. It is
only a hint: a wrong or missing entry costs time, and never changes an answer.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tokenloom.runtime.queue import SLOTS, Producer

_BLOCK_TOKENS = 16
_LEAST_BLOCKS = 2  # A shorter prefix is as well read anywhere.
# Marks for each doubling of the distance from the prompt's end. Fewer are written than sought, so
# that entries last. A prefix is then found to within a fraction of the tokens that follow it.
SOUGHT, WRITTEN = 8, 2
_TAG_MASK = 2**32 - 1


@lru_cache(4096)
def _ends(blocks: int, density: int) -> tuple[int, ...]:
    found = {
        ((blocks >> level) - back) << level
        for level in range(blocks.bit_length())
        for back in range(min(density, blocks >> level))
    }
    return tuple(end * _BLOCK_TOKENS for end in sorted(found) if end >= _LEAST_BLOCKS)


def lengths_of(tokens: int, density: int) -> tuple[int, ...]:
    """The prefixes that get marks, shortest first: ends of blocks, close together near the end."""
    return _ends(tokens // _BLOCK_TOKENS, density)


def marks_of(seed: bytes, tokens: Sequence[int], lengths: Iterable[int]) -> "array[int]":
    """Only prompts with the same `seed` have marks in common."""
    hasher, ids = hashlib.blake2b(seed, digest_size=8), memoryview(array("I", tokens))
    marks, start = array("Q"), 0
    for end in lengths:
        hasher.update(ids[start:end])
        marks.frombytes(hasher.digest())
        start = end
    return marks


class Directory:
    """A slot holds a worker's tag, scrambled by the bits of the mark that did not pick the slot.

    So an empty slot, or another mark's, reads as a tag that no worker has.
    """

    def __init__(self, queue: Producer):
        self._queue = queue
        self._unwritten: dict[int, int] = {}

    @property
    def unwritten(self) -> int:
        return len(self._unwritten)

    def note(self, marks: Iterable[int], tag: int) -> None:
        for mark in marks:
            self._unwritten[(mark >> 32) % SLOTS] = mark & _TAG_MASK ^ tag

    async def exchange(self, marks: Sequence[int]) -> list[int]:
        """Writes what has been noted, and returns each mark's tag. Raises QueueError."""
        writes, self._unwritten = self._unwritten, {}
        values = await self._queue.update_slots(writes, [(mark >> 32) % SLOTS for mark in marks])
        return [mark & _TAG_MASK ^ value for mark, value in zip(marks, values, strict=True)]
