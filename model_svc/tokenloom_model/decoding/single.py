"""A row of one sequence: greedy, one sample, or with no new tokens just a prompt to score."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.decoding.rules import NO_TOKEN, Rules
from tokenloom_model.scheduling.queries import Choice, Query, SamplingParams
from tokenloom_model.scheduling.rows import Failure, Finish, Prompt, Row, Update

GREEDY = SamplingParams()


class SingleRow(Row):
    predictable = True

    def __init__(
        self,
        prompt: Prompt,
        rules: Rules,
        draw: SamplingParams = GREEDY,
        generated: Iterable[int] = (),
    ):
        """It goes on after `generated`, the tokens of earlier attempts."""
        super().__init__(prompt)
        self.sequences[0].tokens += generated
        self._rules = rules
        self._draw = draw
        self.may_edit = rules.may_edit
        self.greedy = not draw.temperature
        self._penalises = rules.penalises

    @cached_property
    def max_length(self) -> int:
        return len(self.prompt.tokens) + self._rules.max_new_tokens

    @property
    def draft_room(self) -> int:
        """How many draft tokens could be of use. A step yields one more than it accepts."""
        sequence, longest = self.sequences[0], self.max_length - 1
        if not sequence.rescaled:  # Past that length, all its keys are made again.
            longest = min(longest, sequence.layout.rescale_after or longest)
        return max(0, longest - len(sequence.tokens))

    @property
    def has_format(self) -> bool:
        return self._rules.constraint is not None

    def ends_at(self, token: int) -> bool:
        """A draft must stop short of such a token."""
        return token in self._rules.end_tokens or token in self._rules.stop_tokens

    def draft_query(self, sequence: Sequence) -> Query:
        """Like `query`, for tokens that end in guesses. Only a fork of the constraint is shown
        them: a text that the row never writes could make it give up.
        """
        edits = self._draft_rules.edits(sequence, len(self.prompt.tokens))
        return Query(self._draw, edits)

    @cached_property
    def _draft_rules(self) -> Rules:
        constraint = self._rules.constraint
        return replace(self._rules, constraint=constraint and constraint.fork())

    def query(self, sequence: Sequence) -> Query | None:
        if self._rules.max_new_tokens == 0:
            return None
        if self.steady_query and not self._penalises:  # Penalties hold one sequence's tokens.
            return self.steady_query
        rules, length = self._rules, len(self.prompt.tokens)
        query = Query(self._draw, rules.edits(sequence, length), rules.alternatives)
        if sequence is self.sequences[0] and rules.is_steady(len(sequence.tokens) - length):
            self.steady_query = query
        return query

    def advance(self, sequence: Sequence, choices: list[Choice]) -> list[Update] | Failure:
        rules, tokens = self._rules, sequence.tokens
        position = len(tokens) - len(self.prompt.tokens)
        finish: Finish | None = Finish.LENGTH
        if rules.max_new_tokens:
            if not choices:
                return rules.failure(self) or Failure(self, NO_TOKEN)
            for choice in choices:
                tokens.append(choice.token)
            finish = rules.finish(tokens[-1], position + len(choices))
        self.finished = finish is not None
        if self._penalises:
            sequence.history()  # The steady query holds it.
        if rules.constraint and not self.finished:
            rules.constraint.expect(tokens[len(self.prompt.tokens) :])
        return [Update(self, self._draw.sequence_index, position, choices, finish)]
