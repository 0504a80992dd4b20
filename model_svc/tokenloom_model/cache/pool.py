"""Hands out the blocks of the KV cache, and remembers what they hold."""

import hashlib
import math
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

BLOCK_SIZE = 16  # Tokens per block.
STALE_SECONDS = 600  # A block unused for so long no longer counts as part of its caller's share.

# The caller that a block is kept for. None: bulk work, or a part-filled block.
Owner = bytes | None


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def block_key(previous_key: bytes, tokens: list[int]) -> bytes:
    """Names a block by its tokens and all those before it."""
    return hashlib.blake2b(previous_key + array("I", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block is referenced, unused but still findable by its key, or free.

    Unused blocks are evicted oldest first: bulk work's, then stale ones, and then those of the
    caller that has the most blocks.
    """

    def __init__(self, size: int, max_bulk: int | None = None, max_unused: int | None = None):
        """At most `max_unused` unused blocks are kept, and `max_bulk` of them for bulk work.

        With 0 for either, none is kept at all.
        """
        self.size = size
        self.now = 0.0  # In seconds. Whoever has a clock keeps it current.
        self.may_grow = True  # Unset: memory is short, so unused blocks go before new ones.
        self.reuse_after = math.inf  # So do they while any has been unused for this many seconds.
        # Told of each block that is named for a caller, and of each that it then evicts unused.
        self.on_kept: Callable[[bytes], None] | None = None
        self.on_evicted: Callable[[int, bytes], None] | None = None
        self.max_unused = 0 if max_bulk == 0 else size if max_unused is None else max_unused
        self._max_bulk = size if max_bulk is None else max_bulk
        self._references: dict[int, int] = {}
        self._unused: OrderedDict[int, float] = OrderedDict()  # Since when. Oldest first.
        self._unused_by: dict[Owner, OrderedDict[int, None]] = {}
        self._freed: list[int] = []
        self._fresh = 0  # No block from here on was ever written, so none takes memory yet.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._owner_of: dict[int, Owner] = {}  # Of the blocks that have keys.
        self._owned: Counter[Owner] = Counter()

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    @property
    def unused(self) -> int:
        return len(self._unused)

    def references(self, block: int | None) -> int:
        return 0 if block is None else self._references.get(block, 0)

    def has(self, key: bytes) -> bool:
        return self.find(key) is not None

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def take(self) -> int:
        if not self._freed and self._unused and not self._grows():
            self._evict_least_wanted()
        if self._freed:
            block = self._freed.pop()
        else:
            block, self._fresh = self._fresh, self._fresh + 1
        self._references[block] = 1
        return block

    def take_many(self, count: int) -> list[int]:
        return [self.take() for _ in range(count)]

    def take_found(self, keys: list[bytes]) -> list[int]:
        """Unused blocks with all that they hold, for one sequence to write on in. All or none."""
        blocks = [block for key in keys if (block := self._block_of.get(key, -1)) in self._unused]
        if len(blocks) < len(keys):
            return []
        for block in blocks:
            self._evict(block)
            self._references[self._freed.pop()] = 1
        return blocks

    def share(self, blocks: Iterable[int], owner: Owner = None) -> None:
        """An owner adopts those of them that only bulk rows had used."""
        for block in blocks:
            if block in self._unused:
                self._forget_unused(block)
            if owner is not None and self._owner_of.get(block, owner) is None:
                self._disown(block)
                self._own(block, owner)
            self._references[block] = self._references.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix's end is then evicted before its start.
            self._references[block] -= 1
            if self._references[block] == 0:
                del self._references[block]
                if block in self._key_of:
                    self._unused[block] = self.now
                    self._unused_by.setdefault(self._owner_of[block], OrderedDict())[block] = None
                else:
                    self._freed.append(block)
        while (
            len(self._unused) > self.max_unused
            or len(self._unused_by.get(None, ())) > self._max_bulk
        ):
            self._evict_least_wanted()

    def publish(self, block: int, key: bytes, owner: Owner = None) -> None:
        """The newest copy replaces any other, so that a row's sequences find one another's."""
        if (older := self.find(key)) is not None:
            owner = self._owner_of[older] if owner is None else owner
            self._evict(older)
        self._block_of[key], self._key_of[block] = block, key
        self._own(block, owner)

    def _grows(self) -> bool:
        """Whether a block that was never written is taken rather than an unused one."""
        idle = self.now - next(iter(self._unused.values()))
        return self.may_grow and self._fresh < self.size and idle < self.reuse_after

    def _least_wanted(self) -> int:
        oldest, since = next(iter(self._unused.items()))
        if None in self._unused_by:
            return next(iter(self._unused_by[None]))
        if self.now - since > min(STALE_SECONDS, self.reuse_after):
            return oldest
        return next(iter(self._unused_by[max(self._unused_by, key=self._owned.__getitem__)]))

    def _evict_least_wanted(self) -> None:
        block = self._least_wanted()
        if self.on_evicted and self._owner_of[block] is not None:
            self.on_evicted(block, self._key_of[block])
        self._evict(block)

    def _evict(self, block: int) -> None:
        del self._block_of[self._key_of.pop(block)]
        if block in self._unused:
            self._forget_unused(block)
            self._freed.append(block)
        self._disown(block)

    def _forget_unused(self, block: int) -> None:
        owner = self._owner_of[block]
        del self._unused[block], self._unused_by[owner][block]
        if not self._unused_by[owner]:
            del self._unused_by[owner]

    def _own(self, block: int, owner: Owner) -> None:
        self._owner_of[block] = owner
        self._owned[owner] += 1
        if self.on_kept and owner is not None:
            self.on_kept(self._key_of[block])

    def _disown(self, block: int) -> None:
        owner = self._owner_of.pop(block)
        self._owned[owner] -= 1
        if not self._owned[owner]:
            del self._owned[owner]
