"""One step's work: the plain data that a runner is given, and whose work each part of it is."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom_model.cache.clip import Audio
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.cache.state import Segment
from tokenloom_model.scheduling.queries import Choice, ChunkOutput, Probe, Query
from tokenloom_model.scheduling.rows import Row

_NOTHING = range(0)


class Chunk(NamedTuple):
    """Compute `tokens[start:end]`. Its lists stay as they are until the next step is planned."""

    tokens: list[int]  # The last may be `~n`: whatever chunk n of the step before draws.
    start: int
    end: int
    # Enough for those tokens, in the order of the model's `CacheLayout`. A GPU needs `Ints`.
    blocks: abc.Sequence[int]
    query: Query | None = None  # For the logits of the last of them that is not a draft.
    rotary_offset: int = 0  # From a token's position to its row of the rotary table.
    decoding: bool = False  # It is one token, and earlier steps computed all those before it.
    drafted: int = 0  # How many of its last tokens are guesses.
    may_edit: bool = True  # Whether the query for a guess may have edits if `query` has none.
    scored: range = range(0)  # Tokens to score, each by the logits of the position before it.
    alternatives: int = 0  # For each scored token.
    audio: Audio | None = None  # What its cross-attention sees.
    probe: Probe | None = None
    states: tuple[Segment, ...] = ()  # For recurrent layers. The last ends where it does.
    adapter: int = 0  # As in `Row`.

    @classmethod
    def of(
        cls, row: Row, sequence: Sequence, end: int, query: Query | None, decoding: bool = False
    ) -> "Chunk":
        """The sequence's next tokens."""
        tokens, start, unscored = sequence.tokens, sequence.computed, sequence.unscored
        scored = unscored and range(unscored.start, min(unscored.stop, end + 1))
        audio = row.clip.audio if row.clip else None
        probe = row.probe(sequence) if end == len(tokens) else None
        return cls(
            *(tokens, start, end, sequence.blocks, query, sequence.rotary_offset, decoding, 0),
            *(row.may_edit, scored, row.prompt.alternatives, audio, probe),
            sequence.state.segments if sequence.state else (),
            row.adapter,
        )

    @staticmethod
    def streamed(row: Row, sequence: Sequence, query: Query | None) -> "Chunk":
        """`of` for a streaming sequence, in a quarter of the time."""
        start, state = sequence.computed, sequence.state
        fields = (
            sequence.tokens, start, start + 1, sequence.blocks, query, sequence.rotary_offset,
            True, 0, row.may_edit, _NOTHING, 0, None, None, state.segments if state else (),
            row.adapter,
        )  # fmt: skip
        return tuple.__new__(Chunk, fields)


class Encoding(NamedTuple):
    """Take a clip's `encoded` from `start` to `end`. Only one clip at a time is under way."""

    audio: Audio
    start: int
    end: int


@dataclass
class Step:
    """A chunk may read blocks and states that an earlier chunk of the same step writes."""

    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # Block to block, done first.
    encodings: list[Encoding] = field(default_factory=list)  # In order. No chunk depends on them.


@dataclass
class Plan:
    step: Step = field(default_factory=Step)
    owners: list[tuple[Row, Sequence]] = field(default_factory=list)  # One for each chunk.
    unasked: list[int] = field(default_factory=list)  # Chunks whose queries wait for their tokens.


class DraftQuery(NamedTuple):
    """Asks about the logits that follow one of a chunk's guesses."""

    chunk: int
    guess: int
    query: Query


class Runner(ABC):
    overlaps = False  # Whether it has `start` and `read`, which return while a device works.
    speculates = False  # Whether it takes chunks with guesses, and its steps can be timed.
    # The model in fewer bits, or its predictor, on the same cache.
    draft_copy: "Runner | None" = None
    stores: abc.Sequence[Any] = ()  # The tensors that hold the cache, each [blocks, ...].

    @abstractmethod
    def run(self, step: Step) -> list[ChunkOutput]:
        """Returns an output for each chunk."""

    def start(self, step: Step) -> None:
        """Queues the forward pass. The last step's outputs need not have been waited for."""
        raise NotImplementedError

    def read(self, step: Step) -> abc.Callable[[], list[ChunkOutput]]:
        """Queues the rest, once they have. Returns what waits for this step's outputs."""
        raise NotImplementedError

    def answer_drafts(self, queries: list[DraftQuery]) -> list[list[Choice]]:
        """From the logits of the last step."""
        raise NotImplementedError

    def redo(self, segments: list[Segment]) -> None:
        """Takes each state through the first `end` tokens of its log, which the last step wrote."""
        raise NotImplementedError
