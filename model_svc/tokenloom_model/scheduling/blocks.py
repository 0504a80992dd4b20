"""Hands out the blocks of the KV cache, and remembers what the full ones hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

BLOCK_SIZE = 16  # Tokens per block.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def block_key(previous_key: bytes, tokens: list[int]) -> bytes:
    """Names a full block by its tokens and all those before it."""
    return hashlib.blake2b(previous_key + array("I", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block is referenced, unused but still findable by its key, or free."""

    def __init__(self, size: int, max_unused: int | None = None):
        self.size = size
        self._max_unused = size if max_unused is None else max_unused
        self._references: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()  # Oldest first.
        self._freed: list[int] = []
        self._fresh = 0  # No block from here on was ever written, so none takes memory yet.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    def references(self, block: int | None) -> int:
        return 0 if block is None else self._references.get(block, 0)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def take(self) -> int:
        if not self._freed and self._fresh == self.size:
            self._evict(next(iter(self._unused)))
        if self._freed:
            block = self._freed.pop()
        else:
            block, self._fresh = self._fresh, self._fresh + 1
        self._references[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._unused.pop(block, None)
            self._references[block] = self._references.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # A prefix's end is then evicted before its start.
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if block in self._key_of:
                    self._unused[block] = None
                else:
                    self._freed.append(block)
        while len(self._unused) > self._max_unused:
            self._evict(next(iter(self._unused)))

    def publish(self, block: int, key: bytes) -> None:
        """The newest copy replaces any other, so that a row's sequences find one another's."""
        if (older := self.find(key)) is not None:
            self._evict(older)
        self._block_of[key], self._key_of[block] = block, key

    def _evict(self, block: int) -> None:
        del self._block_of[self._key_of.pop(block)]
        if block in self._unused:
            del self._unused[block]
            self._freed.append(block)
