"""A row that generates nothing: its answer is one vector for its whole text."""

import math
from array import array

from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.scheduling.queries import Choice, Finding, Pool
from tokenloom_model.scheduling.rows import Failure, Finish, Prompt, Row, Update


class PoolingRow(Row):
    def __init__(self, prompt: Prompt, pool: Pool, whole: bool):
        super().__init__(prompt)
        self.sequences[0].whole = whole
        self._pool, self._vector = pool, b""

    @property
    def max_length(self) -> int:
        return len(self.prompt.tokens)

    def query(self, sequence: Sequence) -> None:
        return None

    def probe(self, sequence: Sequence) -> Pool:
        return self._pool

    def note(self, sequence: Sequence, finding: Finding) -> None:
        self._vector = finding.vector

    def advance(self, sequence: Sequence, choices: list[Choice]) -> list[Update] | Failure:
        if not math.isfinite(sum(array("f", self._vector))):
            return Failure(self, "the text has no answer: the model's outputs are not numbers")
        self.finished = True
        return [Update(self, 0, 0, [], Finish.LENGTH, vector=self._vector)]
