"""The cache of cross-attention: what the encoder makes of the audio that a row attends to."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tokenloom_model.cache.pool import BlockPool, Owner, block_key, blocks_for
from tokenloom_model.cache.table import BlockTable

SAMPLE_RATE = 16_000
CLIP_SAMPLES = 30 * SAMPLE_RATE  # A shorter clip is padded to this, so all cost the same.
CLIP_POSITIONS = 1500
POSITION_SAMPLES = CLIP_SAMPLES // CLIP_POSITIONS
CLIP_BLOCKS = blocks_for(CLIP_POSITIONS)


class Audio(NamedTuple):
    """A clip as a runner sees it."""

    blocks: list[int]
    samples: bytes  # Little-endian int16.

    @property
    def heard(self) -> int:
        """How many positions are not padding: those whose two frames both start in the samples."""
        return (len(self.samples) // 2 + POSITION_SAMPLES // 2 - 1) // POSITION_SAMPLES


@dataclass(eq=False)
class Clip(BlockTable):
    """It takes all its blocks at once, and its list of them is replaced rather than changed."""

    samples: bytes
    scope: bytes = b""  # Only clips of one scope share blocks.
    positions: int = CLIP_POSITIONS
    encoded: int = 0  # Work done so far, in positions through the whole encoder.
    blocks: list[int] = field(default_factory=list)
    _owner: Owner = None

    @property
    def audio(self) -> Audio:
        return Audio(self.blocks, self.samples)

    @property
    def seconds(self) -> float:
        return len(self.samples) / 2 / SAMPLE_RATE

    @cached_property
    def digest(self) -> bytes:
        """The scope of every sequence that attends to it."""
        return hashlib.sha256(hashlib.sha256(self.samples).digest() + self.scope).digest()

    @cached_property
    def keys(self) -> list[bytes]:
        """A name for each block. A sequence's names are a byte longer, so none is the same."""
        return [block_key(self.digest, [index]) for index in range(blocks_for(self.positions))]

    @property
    def pending(self) -> int:
        return self.positions - self.encoded

    @property
    def blocks_to_come(self) -> int:
        return len(self.keys) - len(self.blocks)

    def shareable_keys(self, pool: BlockPool) -> list[bytes]:
        """Each position depends on all the others, so a part of an encoding saves nothing."""
        return self.keys if all(pool.find(key) is not None for key in self.keys) else []

    def admit(self, pool: BlockPool, owner: Owner) -> None:
        """Takes the cached encoding of the same audio, or else blocks for the encoder to fill."""
        self._owner = owner
        if keys := self.shareable_keys(pool):
            self.blocks = [block for key in keys if (block := pool.find(key)) is not None]
            self.encoded = self.positions
            pool.share(self.blocks, owner)
        else:
            self.blocks = pool.take_many(len(self.keys))

    def advance(self, pool: BlockPool, work: int) -> None:
        self.encoded += work
        for block, key in () if self.pending else zip(self.blocks, self.keys, strict=True):
            pool.publish(block, key, self._owner)

    def release(self, pool: BlockPool) -> None:
        pool.release(self.blocks)
        self.blocks, self.encoded = [], 0
