"""A row of one sequence that grows by a token each time it catches up."""

from collections.abc import Iterable

from tokenloom_model.scheduling.blocks import blocks_for
from tokenloom_model.scheduling.rows import Event, Failure, Finish, Reading, Row, Sequence, Update


class SingleRow(Row):
    def __init__(self, prompt: list[int], max_new_tokens: int, end_tokens: Iterable[int] = ()):
        self.sequences = [Sequence(list(prompt))]
        self._prompt_length = len(prompt)
        self._max_new_tokens = max_new_tokens
        self._end_tokens = frozenset(end_tokens)

    @property
    def peak_blocks(self) -> int:
        return blocks_for(self._prompt_length + self._max_new_tokens)

    def advance(self, sequence: Sequence, reading: Reading) -> list[Event]:
        if reading.token is None:
            self.finished = True
            return [Failure(self, "the model's logits are NaN or infinite")]
        position = len(sequence.tokens) - self._prompt_length
        sequence.tokens.append(reading.token)
        finish = None
        if reading.token in self._end_tokens:
            finish = Finish.EOS
        elif position + 1 == self._max_new_tokens:
            finish = Finish.LENGTH
        self.finished = finish is not None
        return [Update(self, position, (reading.token,), finish)]
