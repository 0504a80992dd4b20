"""The settings that every way of decoding shares: when to end, and what to discourage."""

from collections import abc
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.scheduling.queries import Edits, Penalties
from tokenloom_model.scheduling.rows import Failure, Finish, Row

NO_TOKEN = "no token can be chosen: the model's logits are not numbers, or every token is banned"


class Constraint(Protocol):
    """Holds an output to a format. Its answers depend only on the tokens that it is given.

    So beams share one, a recomputed row needs nothing from it, and a draft is undone by leaving it
    out of the next call. A call costs only as much as its tokens differ from the last call's.
    """

    @property
    def problem(self) -> str | None:
        """Set once the format has proved too complex, or a dead end. It then allows nothing."""

    def accepted(self, generated: list[int]) -> int:
        """How many of the leading tokens keep to the format. An end token never counts."""

    def mask(self, generated: list[int]) -> bytes | None:
        """The tokens that may come next, for `Edits.mask`, or None if all may.

        No token may follow one that is not accepted. The end tokens are among them just when the
        text so far is a whole answer.
        """

    def merged(self, generated: list[int]) -> abc.Sequence[int]:
        """For `Edits.merged`: a token, and then those that the mask bans and it stands in for."""

    def fork(self) -> "Constraint":
        """One that gives the same answers, and can give up without this one doing so."""

    def expect(self, generated: list[int]) -> None:
        """A hint that this mask is wanted next, so that many rows' can be made side by side."""


@dataclass(frozen=True)
class Bans:
    """The tokens that a checkpoint says its model must never generate."""

    first: tuple[int, ...] = ()  # As an output's first token.
    sequences: tuple[tuple[int, ...], ...] = ()  # The last token of each may not follow the rest.

    def __bool__(self) -> bool:
        return bool(self.first or self.sequences)

    def after(self, tokens: list[int], prompt_length: int) -> set[int]:
        banned = set(self.first) if len(tokens) == prompt_length else set()
        for *before, last in self.sequences:
            if not before or tokens[-len(before) :] == before:
                banned.add(last)
        return banned


NO_BANS = Bans()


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
    logit_bias: abc.Mapping[int, float] = field(default_factory=dict)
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
        return bool(self.no_repeat_ngram_size or self.bans or self.constraint)

    def is_steady(self, generated: int) -> bool:
        """Whether the edits after so many tokens serve for every later token too."""
        if self.no_repeat_ngram_size or self.constraint or generated < self.min_new_tokens:
            return False
        bans = self.bans
        return not (bans.first and not generated) and all(len(ban) == 1 for ban in bans.sequences)

    def edits(self, sequence: Sequence, prompt_length: int) -> Edits | None:
        """A function of the tokens alone, so that forks and recomputed rows need no state."""
        tokens, penalties = sequence.tokens, self._penalties(sequence, prompt_length)
        mask = self.constraint.mask(tokens[prompt_length:]) if self.constraint else None
        banned = _ngram_completions(sequence, self.no_repeat_ngram_size)
        if banned and mask and not int.from_bytes(mask, "little") & ~sum(1 << t for t in banned):
            banned.clear()  # What is forced, such as the end of a chat's reasoning, may repeat.
        banned |= self.bans.after(tokens, prompt_length)
        if len(tokens) - prompt_length < self.min_new_tokens:
            banned |= self.end_tokens | self.stop_tokens
        if penalties or banned or mask:
            merged = self.constraint.merged(tokens[prompt_length:]) if self.constraint else ()
            return Edits(penalties, merged, banned, mask=mask)
        return None

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def _penalties(self, sequence: Sequence, prompt_length: int) -> Penalties | None:
        if not (self.penalises or self.logit_bias):
            return None
        history = sequence.history() if self.penalises else None
        amounts = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return Penalties(history, prompt_length, *amounts, self.logit_bias)


def _ngram_completions(sequence: Sequence, size: int) -> set[int]:
    """The tokens that would complete a run of `size` tokens that has come before."""
    length = len(sequence.tokens)
    if not 0 < size <= length:
        return set()
    tokens = np.frombuffer(sequence.history(), np.int32, length)
    ends = np.arange(size - 1, length)
    for back in range(1, size):
        if not len(ends := ends[tokens[ends - back] == tokens[-back]]):
            break
    return set(tokens[ends].tolist())
