"""Audio that a row attends to: where its encoding lives, and whose turn it is at the encoder."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from tokenloom_model.cache.pool import Owner, block_key, blocks_for
from tokenloom_model.scheduling.turns import Turns

SAMPLE_RATE = 16_000
CLIP_SAMPLES = 30 * SAMPLE_RATE  # A shorter clip is padded to this, so all cost the same.
CLIP_POSITIONS = 1500
POSITION_SAMPLES = CLIP_SAMPLES // CLIP_POSITIONS
CLIP_BLOCKS = blocks_for(CLIP_POSITIONS)

_LOOKAHEAD = 16  # How many clips a worker holds for its encoder before it stops taking more.
_YIELDS_PER_SECOND = 2  # How many later clips a second of audio lets go first.


@dataclass(eq=False)
class Clip:
    """The encoder's output is kept as the decoder's keys and values, in blocks like any others."""

    samples: bytes  # Little-endian int16.
    scope: bytes = b""  # Only clips of one scope share blocks.
    positions: int = CLIP_POSITIONS
    encoded: int = 0  # Work done so far, in positions through the whole encoder.
    blocks: list[int] = field(default_factory=list)
    owner: Owner = None  # Of its blocks.

    @property
    def pending(self) -> int:
        return self.positions - self.encoded

    @property
    def seconds(self) -> float:
        return len(self.samples) / 2 / SAMPLE_RATE

    @property
    def heard(self) -> int:
        """How many positions are not padding: those whose two frames both start in the samples."""
        return (len(self.samples) // 2 + POSITION_SAMPLES // 2 - 1) // POSITION_SAMPLES

    @cached_property
    def digest(self) -> bytes:
        """The scope of every sequence that attends to it."""
        return hashlib.sha256(hashlib.sha256(self.samples).digest() + self.scope).digest()

    @cached_property
    def keys(self) -> list[bytes]:
        """A name for each block. A sequence's names hash 16 tokens, so none is the same."""
        return [block_key(self.digest, [index]) for index in range(blocks_for(self.positions))]


@dataclass(frozen=True, slots=True)
class Encoding:
    """Take a clip's `encoded` from `start` to `end`. Only one clip at a time is under way."""

    clip: Clip
    start: int
    end: int


class EncoderQueue:
    """Callers take turns, a clip each. A caller's short clips go first, since they finish soonest,
    and a long one is passed only so many times.
    """

    def __init__(self) -> None:
        self._tickets: dict[Clip, float] = {}
        self._senders: dict[Clip, tuple[bytes, Hashable]] = {}
        self._turns = Turns()
        self._arrivals = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def has_room(self, arriving: int) -> bool:
        return len(self._tickets) + arriving < _LOOKAHEAD

    def add(self, clip: Clip, caller: bytes, flow: Hashable) -> None:
        self._arrivals += 1
        self._tickets[clip] = self._arrivals + clip.seconds * _YIELDS_PER_SECOND
        self._senders[clip] = caller, flow

    def discard(self, clip: Clip) -> None:
        self._tickets.pop(clip, None)
        self._senders.pop(clip, None)

    def take(self, budget: int) -> list[Encoding]:
        """Spends the budget, a token for each position. The work counts as done from now."""
        encodings = []
        while budget and self._tickets:
            clip = next((clip for clip in self._tickets if clip.encoded), None) or self._next()
            work = min(budget, clip.pending)
            encodings.append(Encoding(clip, clip.encoded, clip.encoded + work))
            clip.encoded += work
            budget -= work
            if not clip.pending:
                self.discard(clip)
        return encodings

    def _next(self) -> Clip:
        turns, senders = self._turns, self._senders
        turns.begin_round(senders.values())
        clip = min(senders, key=lambda clip: (turns.order(*senders[clip]), self._tickets[clip]))
        turns.serve(*senders[clip])
        return clip
