"""What the scheduler runs, and what comes of it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from tokenloom_model.cache.clip import Clip
from tokenloom_model.cache.pool import BLOCK_SIZE, Owner, blocks_for
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.cache.table import BlockTable
from tokenloom_model.scheduling.queries import Choice, Finding, Logprob, Probe, Query, Stretch


class Finish(Enum):
    LENGTH = auto()
    EOS = auto()
    STOP = auto()


@dataclass(frozen=True)
class Heard:
    """What the model makes of a clip before it writes anything."""

    language_token: int | None
    language_probability: float  # 0 unless the language was detected.
    no_speech_probability: float
    stretches: tuple[Stretch, ...] = ()


@dataclass(frozen=True)
class Prefilled:
    """A row's first event."""

    row: "Row"
    cached_tokens: int
    logprobs: list[Logprob]
    heard: Heard | None = None


@dataclass(slots=True)  # A frozen one takes four times as long to make.
class Update:
    """New tokens of one of a row's outputs."""

    row: "Row"
    index: int
    position: int  # How many generated tokens come before these.
    choices: list[Choice]
    finish: Finish | None = None
    score: float | None = None
    token_ends: tuple[int, ...] = ()  # With `finish`: in the clip, for all the output's tokens.
    vector: bytes = b""  # With `finish`, as in `Finding`.


@dataclass(frozen=True)
class Failure:
    row: "Row"
    message: str
    invalid: bool = False  # The request is at fault.


Event = Prefilled | Update | Failure


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    scope: bytes = b""
    score_from: int | None = None  # Set: the tokens from this one on are scored. At least 1.
    alternatives: int = 0  # For each scored token.


class Row(ABC):
    """A request inside a worker. Each way of decoding is a subclass."""

    width = 1  # The most sequences that it can have.
    bulk = False  # Whether it gives way to other rows.
    caller = b""  # Callers share the worker evenly.
    adapter = 0  # Its place among the model's, from 1. With 0, the model runs as it is.
    may_edit = True  # Whether a query with no edits can be followed by one with some.
    # Whether it is one sequence that each step extends by the token drawn, or ends. Its next step
    # can then be planned before that token is known.
    predictable = False
    clip: Clip | None = None  # Set: its sequences attend to this, and wait until it is encoded.

    def __init__(self, prompt: Prompt):
        self.prompt = prompt
        self.request: Hashable = object()  # The same for all the rows of one request.
        unscored = range(prompt.score_from or len(prompt.tokens), len(prompt.tokens))
        # Admitted, preempted and freed together. To fork, a row replaces the list.
        self.sequences = [Sequence(list(prompt.tokens), prompt.scope, unscored)]
        self.finished = False
        self.scheduled = False  # From when a scheduler takes it until it finishes or is removed.
        self.steady_query: Query | None = None  # Set: what `query` gives from now on.
        self.cached_tokens: int | None = None  # Known once it is first planned.
        self.prompt_logprobs: list[Logprob] = []
        self.prompt_reported = False

    @property
    def tables(self) -> list[BlockTable]:
        tables = [table for sequence in self.sequences for table in sequence.tables]
        return [*tables, self.clip] if self.clip else tables

    @property
    def pending(self) -> int:
        """The work, in tokens, that it has waiting."""
        return sum(s.pending for s in self.sequences) + (self.clip.pending if self.clip else 0)

    @property
    def blocks_to_come(self) -> int:
        return sum(table.blocks_to_come for table in self.tables)

    @property
    def cross_blocks(self) -> int:
        return len(self.clip.keys) if self.clip else 0

    @property
    def decoding(self) -> bool:
        """Whether earlier steps have computed all but its sequences' last tokens."""
        return all(s.computed and s.pending <= 1 for s in self.sequences)

    @property
    def cache_owner(self) -> Owner:
        return None if self.bulk else self.caller

    @property
    def ready(self) -> bool:
        """Whether its sequences can be computed."""
        return not (self.clip and self.clip.pending)

    @property
    @abstractmethod
    def max_length(self) -> int:
        """Of a sequence, with its prompt."""

    @property
    def peak_blocks(self) -> int:
        """The most that it can need at once for one group of layers that keep every token."""
        shared = len(self.prompt.tokens) // BLOCK_SIZE
        return shared + self.width * (blocks_for(self.max_length) - shared) + self.cross_blocks

    @abstractmethod
    def query(self, sequence: Sequence) -> Query | None:
        """What to read from the logits after the sequence's last token, if anything."""

    def probe(self, sequence: Sequence) -> Probe | None:
        """What else to find out once all the sequence's tokens are computed."""
        return None

    def note(self, sequence: Sequence, finding: Finding) -> None:
        """Takes the answer to `probe`, just before `advance`."""
        raise NotImplementedError

    @abstractmethod
    def advance(
        self, sequence: Sequence, choices: list[Choice]
    ) -> Iterable[Prefilled | Update] | Failure:
        """Takes the answer to `query`: extends or forks sequences, or finishes."""
