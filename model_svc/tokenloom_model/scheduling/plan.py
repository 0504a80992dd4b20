"""One step's work, as the scheduler hands it to a runner."""

from dataclasses import dataclass, field
from typing import Protocol

from tokenloom_model.scheduling.rows import Reading, Row, Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """Compute `sequence.tokens[start:end]`. The sequence already has the blocks for them."""

    row: Row
    sequence: Sequence
    start: int
    end: int

    @property
    def catches_up(self) -> bool:
        return self.end == len(self.sequence.tokens)


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)


class Runner(Protocol):
    def run(self, plan: Plan) -> list[Reading | None]:
        """Returns a reading for each chunk that catches up, and None for each other."""
