"""The cache of recurrent layers: one state for all of a sequence's tokens so far.

It lies in blocks of the same pool as keys and values. A step reads a state from one list of blocks
and writes the next to another, or to the same if nothing else needs it. So forking a sequence,
taking a snapshot and starting from one need no copy of their own.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, Owner, blocks_for
from tokenloom_model.cache.table import BlockTable, Ints, ints

MOST_LOGGED = 24  # Tokens whose inputs a state's blocks can hold instead.
_LEAST_SAVED = 2 * BLOCK_SIZE  # A snapshot that spares fewer tokens is not worth its memory.
# A template ends a prompt with a few tokens that the next turn has otherwise, such as `<think>`.
_OPENING = 8
# A prompt that differs only in a late part, such as the question after a document.
_LATE_PARTS = (256, 2048, 16_384)


Blocks = Sequence[int]
Digest = Callable[[int], bytes]  # Names a sequence's tokens up to a position.


class Segment(NamedTuple):
    """A chunk's tokens from where its previous segment ends, or from its start, up to `end`.

    Its source may be an earlier segment's target in the same step, unless it is its own target too.
    """

    end: int  # A position. A runner's own segments count in rows of its batch or of a log.
    source: Blocks = ()  # Empty: the state before any token.
    target: Blocks = ()  # Empty: the state that follows is not kept.
    log: Blocks = ()  # For the tokens' inputs, so that any first few can be redone.


def snapshot_positions(
    prompt: Sequence[int], reusable: int, found: int, matched: int, turn_ends: Container[int]
) -> list[int]:
    """Where later prompts are likely to part from this one, at the ends of blocks.

    It starts from the snapshot at `found`, and the cache has keys for its first `matched` tokens.
    """
    end = min(len(prompt) - _OPENING, reusable)
    ends = [at + 1 for at, token in enumerate(prompt) if token in turn_ends] if not found else []
    likely = [end, matched]
    if len(ends) > 1:
        likely.append(ends[0])  # The first of several turns is the system's.
    likely += [end - part for part in _LATE_PARTS if end - 2 * part >= found]
    aligned = {min(position, end) // BLOCK_SIZE * BLOCK_SIZE for position in likely}
    return sorted(position for position in aligned if position - found >= _LEAST_SAVED)


@dataclass(eq=False)
class State(BlockTable):
    size: int  # In blocks.
    blocks: Ints = field(default_factory=ints)  # Replaced rather than changed.
    borrowed: bool = False  # Whether they are a snapshot, and so must stay as they are.
    snapshots: list[int] = field(default_factory=list)  # The positions at which to take them.
    resumed: int = 0  # The position of the last snapshot that it started from.
    segments: tuple[Segment, ...] = ()  # Of the step that it was last planned in.
    _in_use: list[int] = field(default_factory=list)  # The others that this step reads or writes.

    @property
    def held(self) -> list[int]:
        return [*self.blocks, *self._in_use]

    @property
    def blocks_to_come(self) -> int:
        """One that starts from a snapshot holds that too, for a step."""
        if not self.blocks:
            return 2 * self.size
        return self.size if self.borrowed else 0

    def shareable_keys(self, pool: BlockPool) -> list[bytes]:
        return []

    def keys(self, digest: bytes) -> list[bytes]:
        """Names its blocks by a hash of the tokens. No block of keys has so long a name."""
        return [digest + index.to_bytes(4) for index in range(self.size)]

    def find(self, pool: BlockPool, digest: bytes) -> list[int]:
        """A whole snapshot, or nothing."""
        if pool.find(digest + bytes(4)) is None:
            return []
        blocks = [block for key in self.keys(digest) if (block := pool.find(key)) is not None]
        return blocks if len(blocks) == self.size else []

    def last_snapshot(self, pool: BlockPool, ends: list[int], digest: Digest) -> int:
        """The first of `ends` that has a snapshot, or 0."""
        return next((end for end in ends if self.find(pool, digest(end))), 0)

    def its_snapshots(self, pool: BlockPool, digest: Digest) -> list[tuple[int, list[int]]]:
        """Those that it took, or else the one that it started from, each with its position."""
        for positions in (self.snapshots, [self.resumed] if self.resumed else []):
            if found := [
                (at, blocks) for at in positions if (blocks := self.find(pool, digest(at)))
            ]:
                return found
        return []

    def fork(self) -> "State":
        return State(self.size, self.blocks, self.borrowed, self.snapshots, self.resumed)

    def start_from(self, pool: BlockPool, position: int, digest: Digest, owner: Owner) -> None:
        """Borrows the snapshot there."""
        pool.share(snapshot := self.find(pool, digest(position)), owner)
        self._replace(pool, snapshot)
        self.borrowed, self.resumed = True, position

    def take_over(self, pool: BlockPool, blocks: list[int], position: int, prompt: int) -> None:
        """Goes on in the blocks of an answer's last state, at `position` of so long a prompt."""
        self._replace(pool, blocks)
        # That uses the state up, so a run of short turns must still leave snapshots.
        if self.snapshots and self.snapshots[-1] <= position < prompt - BLOCK_SIZE:
            self.snapshots = [*self.snapshots, blocks_for(position + 1) * BLOCK_SIZE]

    def is_own(self, pool: BlockPool) -> bool:
        return bool(self.blocks) and not self.borrowed and pool.references(self.blocks[0]) == 1

    def extend(self, pool: BlockPool, tokens: range, digest: Digest, owner: Owner) -> None:
        """Readies the segments for these tokens. A snapshot is taken only from spare blocks."""
        source: Blocks = self.blocks
        segments = []
        if not self.is_own(pool):
            self._in_use += source
            self.blocks, self.borrowed = ints(pool.take_many(self.size)), False
        for position in self.snapshots:
            if not tokens.start < position <= tokens.stop or pool.available < 2 * self.size:
                continue
            if not self.find(pool, digest(position)):
                self._in_use += (snapshot := pool.take_many(self.size))
                for block, key in zip(snapshot, self.keys(digest(position)), strict=True):
                    pool.publish(block, key, owner)
                segments.append(Segment(position, source, snapshot))
                source = snapshot
        self.segments = (*segments, Segment(tokens.stop, source, self.blocks))

    def advance(self, pool: BlockPool) -> None:
        if self._in_use:
            pool.release(self._in_use)
            self._in_use = []

    def release(self, pool: BlockPool) -> None:
        self._replace(pool, [])

    def _replace(self, pool: BlockPool, blocks: list[int]) -> None:
        pool.release(self.held)
        self.blocks, self.borrowed, self._in_use = ints(blocks), False, []
