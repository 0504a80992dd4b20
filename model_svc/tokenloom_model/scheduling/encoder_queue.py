"""Whose clip goes through the encoder next."""

from collections.abc import Hashable

from tokenloom_model.cache.clip import Clip
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.scheduling.plan import Encoding
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.turns import Turns

_LOOKAHEAD = 16  # How many clips a worker holds for its encoder before it stops taking more.
_YIELDS_PER_SECOND = 2  # How many later clips a second of audio lets go first.


class EncoderQueue:
    """Callers take turns, a clip each. A caller's short clips go first, since they finish soonest,
    and a long one is passed only so many times.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._tickets: dict[Clip, float] = {}
        self._senders: dict[Clip, tuple[bytes, Hashable]] = {}
        self._turns = Turns()
        self._arrivals = 0

    def __len__(self) -> int:
        return len(self._tickets)

    def has_room(self, arriving: int) -> bool:
        return len(self._tickets) + arriving < _LOOKAHEAD

    def add(self, row: Row, flow: Hashable) -> None:
        """If it has anything to encode."""
        if (clip := row.clip) and clip.pending:
            self._arrivals += 1
            self._tickets[clip] = self._arrivals + clip.seconds * _YIELDS_PER_SECOND
            self._senders[clip] = row.caller, flow

    def discard(self, row: Row) -> None:
        if row.clip in self._tickets:
            del self._tickets[row.clip], self._senders[row.clip]

    def take(self, budget: int) -> list[Encoding]:
        """Spends the budget, a token for each position. The work counts as done from now."""
        encodings = []
        while budget and self._tickets:
            clip = next((clip for clip in self._tickets if clip.encoded), None) or self._next()
            work = min(budget, clip.pending)
            encodings.append(Encoding(clip.audio, clip.encoded, clip.encoded + work))
            clip.advance(self._pool, work)
            budget -= work
            if not clip.pending:
                del self._tickets[clip], self._senders[clip]
        return encodings

    def _next(self) -> Clip:
        turns, senders = self._turns, self._senders
        turns.begin_round(senders.values())
        clip = min(senders, key=lambda clip: (turns.order(*senders[clip]), self._tickets[clip]))
        turns.serve(*senders[clip])
        return clip
