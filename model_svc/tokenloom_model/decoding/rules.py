"""The settings that every way of decoding shares: when to end, and what to discourage."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenloom_model.decoding.bans import NO_BANS, Bans
from tokenloom_model.decoding.constraint import Constraint
from tokenloom_model.scheduling.queries import Edits
from tokenloom_model.scheduling.rows import Failure, Finish, Row

NO_TOKEN = "no token can be chosen: the model's logits are not numbers, or every token is banned"


@dataclass(frozen=True)
class Rules:
    max_new_tokens: int
    min_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    stop_tokens: frozenset[int] = frozenset()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    alternatives: int | None = None  # Set: report log-probabilities.
    constraint: Constraint | None = None
    bans: Bans = NO_BANS

    def failure(self, row: Row) -> Failure | None:
        """Whether the constraint has given up."""
        problem = self.constraint.problem if self.constraint else None
        return Failure(row, f"the format stopped the answer: {problem}", True) if problem else None

    def finish(self, token: int, generated: int) -> Finish | None:
        """Whether this token, the last of `generated`, ends the output."""
        if token in self.stop_tokens:
            return Finish.STOP
        if token in self.end_tokens:
            return Finish.EOS
        return Finish.LENGTH if generated == self.max_new_tokens else None

    @property
    def may_edit(self) -> bool:
        """Whether a position with no edits can be followed by one with some."""
        penalises = self.presence_penalty or self.frequency_penalty
        return bool(penalises or self.no_repeat_ngram_size or self.bans)

    def edits(self, tokens: list[int], prompt_length: int) -> Edits | None:
        """A function of the tokens alone, so that forks and recomputed rows need no state."""
        repeated = set(tokens) if self.repetition_penalty != 1 else ()
        lowered = {token: -bias for token, bias in self.logit_bias.items()}
        if self.presence_penalty or self.frequency_penalty:
            for token, count in Counter(tokens[prompt_length:]).items():
                penalty = self.presence_penalty + self.frequency_penalty * count
                lowered[token] = penalty - self.logit_bias.get(token, 0.0)
        banned = _ngram_completions(tokens, self.no_repeat_ngram_size)
        banned |= self.bans.after(tokens, prompt_length)
        if len(tokens) - prompt_length < self.min_new_tokens:
            banned |= self.end_tokens | self.stop_tokens
        mask = self.constraint.mask(tokens[prompt_length:]) if self.constraint else None
        if repeated or lowered or banned or mask:
            return Edits(repeated, self.repetition_penalty, lowered, banned, mask=mask)
        return None


def _ngram_completions(tokens: list[int], size: int) -> set[int]:
    """The tokens that would complete a run of `size` tokens that has come before."""
    if size <= 1:
        return set(tokens) if size else set()
    tail = tokens[1 - size :]
    return {
        tokens[at]
        for at in range(size - 1, len(tokens))
        if tokens[at - 1] == tail[-1] and tokens[at + 1 - size : at] == tail
    }
