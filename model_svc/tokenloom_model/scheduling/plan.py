"""One step's work, as the scheduler hands it to a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from tokenloom_model.scheduling.clips import Encoding
from tokenloom_model.scheduling.probes import Probe
from tokenloom_model.scheduling.queries import Choice, Query, Reading
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """Compute `sequence.tokens[start:end]`. The sequence already has the blocks for them."""

    row: Row
    sequence: Sequence
    start: int
    end: int
    query: Query | None  # For the logits of the last of them that is not a draft.
    decoding: bool = False  # It is one token, and earlier steps computed all those before it.
    drafted: int = 0  # How many of its last tokens are guesses. Only a speculator adds any.

    @property
    def scored(self) -> range:
        """The tokens to score. Each is scored by the logits of the position before it."""
        unscored = self.sequence.unscored
        return range(unscored.start, min(unscored.stop, self.end + 1))

    @property
    def probe(self) -> Probe | None:
        return self.row.probe(self.sequence) if self.end == len(self.sequence.tokens) else None

    def next_query(self, choices: list[Choice]) -> Query | None:
        """What to read next, if the last of the choices so far is the token that was drafted."""
        tokens, length = self.sequence.tokens, self.end - self.drafted + len(choices)
        if choices and length <= self.end and choices[-1].token == tokens[length - 1]:
            return self.row.query(Sequence(tokens[:length]))
        return None


@dataclass
class Plan:
    """A chunk may attend to blocks that an earlier chunk of the same plan fills."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # Block to block, done first.
    chunks: list[Chunk] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)  # In order. No chunk depends on them.


class Runner(Protocol):
    def run(self, plan: Plan) -> list[Reading]:
        """Returns a reading for each chunk."""


class DeviceRunner(ABC):
    """A runner that leaves the host free while a device works."""

    def run(self, plan: Plan) -> list[Reading]:
        return self.start(plan)()

    @abstractmethod
    def start(self, plan: Plan) -> Callable[[], list[Reading]]:
        """Sets a device to work on the plan, and returns what waits for the readings."""
