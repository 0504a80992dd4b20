"""A row of one sequence: greedy, one sample, or with no new tokens just a prompt to score."""

from collections.abc import Iterable

from tokenloom_model.decoding.rules import NO_TOKEN, Rules
from tokenloom_model.scheduling.blocks import blocks_for
from tokenloom_model.scheduling.queries import Choice, Draw, Query
from tokenloom_model.scheduling.rows import Failure, Finish, Prompt, Row, Update
from tokenloom_model.scheduling.sequence import Sequence

GREEDY = Draw()


class SingleRow(Row):
    def __init__(
        self, prompt: Prompt, rules: Rules, draw: Draw = GREEDY, generated: Iterable[int] = ()
    ):
        """It goes on after `generated`, the tokens of earlier attempts."""
        super().__init__(prompt)
        self.sequences[0].tokens += generated
        self._rules = rules
        self._draw = draw

    @property
    def peak_blocks(self) -> int:
        return blocks_for(len(self.prompt.tokens) + self._rules.max_new_tokens)

    def query(self, sequence: Sequence) -> Query | None:
        if self._rules.max_new_tokens == 0:
            return None
        return Query(
            self._draw._replace(position=len(sequence.tokens)),
            self._rules.edits(sequence.tokens, len(self.prompt.tokens)),
            self._rules.alternatives,
        )

    def advance(self, sequence: Sequence, choices: list[Choice]) -> list[Update] | Failure:
        position = len(sequence.tokens) - len(self.prompt.tokens)
        finish: Finish | None = Finish.LENGTH
        if self._rules.max_new_tokens:
            if not choices:
                return self._rules.failure(self) or Failure(self, NO_TOKEN)
            sequence.tokens.append(choices[0].token)
            finish = self._rules.finish(choices[0].token, position + 1)
        self.finished = finish is not None
        if self._rules.constraint and not self.finished:
            self._rules.constraint.expect(sequence.tokens[len(self.prompt.tokens) :])
        return [Update(self, self._draw.sequence_index, position, choices, finish)]
