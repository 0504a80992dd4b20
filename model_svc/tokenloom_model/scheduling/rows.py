"""What the scheduler runs, and what comes of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto


@dataclass(eq=False)
class Sequence:
    """There is no prefill or decode phase: `computed` chases the known tokens."""

    tokens: list[int]
    computed: int = 0  # How many of them are in the cache.
    blocks: list[int] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(frozen=True)
class Reading:
    """What the runner read from the logits after a sequence's last token."""

    token: int | None  # None if the logits were not numbers.


class Finish(Enum):
    LENGTH = auto()
    EOS = auto()


@dataclass(frozen=True)
class Update:
    """New tokens of a row's answer."""

    row: "Row"
    position: int  # How many generated tokens come before these.
    tokens: tuple[int, ...]
    finish: Finish | None = None


@dataclass(frozen=True)
class Failure:
    row: "Row"
    message: str


Event = Update | Failure


class Row(ABC):
    """A request inside a worker. Each way of decoding is a subclass."""

    sequences: list[Sequence]  # Admitted, preempted and freed together.
    finished = False

    @property
    @abstractmethod
    def peak_blocks(self) -> int:
        """The most cache blocks that it can need at once."""

    @abstractmethod
    def advance(self, sequence: Sequence, reading: Reading) -> list[Event]:
        """Extends a sequence that has caught up with its tokens, or finishes."""
