"""Beam search, with the candidates, scores and stopping rule of transformers."""

from dataclasses import dataclass

from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.decoding.rules import NO_TOKEN, Rules
from tokenloom_model.scheduling.queries import Choice, Query
from tokenloom_model.scheduling.rows import Failure, Finish, Prompt, Row, Update


@dataclass(frozen=True)
class BeamSettings:
    width: int
    returned: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False


@dataclass(frozen=True)
class _Beam:
    choices: list[Choice]
    score: float  # The sum of log-probabilities; once finished, with the length penalty.
    finish: Finish | None = None


class BeamRow(Row):
    def __init__(self, prompt: Prompt, rules: Rules, settings: BeamSettings):
        super().__init__(prompt)
        self.width = settings.width
        self._rules = rules
        self._settings = settings
        self._live = [_Beam([], 0.0)]  # One for each sequence, best first.
        self._ended: list[_Beam] = []  # Best first.
        self._offers: dict[Sequence, list[Choice]] = {}
        self._sent = 0

    @property
    def max_length(self) -> int:
        return len(self.prompt.tokens) + self._rules.max_new_tokens

    def query(self, sequence: Sequence) -> Query:
        # Enough that a full set of beams goes on even if every ending token is among them.
        candidates = self.width + len(self._rules.end_tokens | self._rules.stop_tokens)
        edits = self._rules.edits(sequence, len(self.prompt.tokens))
        return Query(candidates, edits, self._rules.alternatives)

    def advance(self, sequence: Sequence, choices: list[Choice]) -> list[Update] | Failure:
        """The beams may catch up in different steps; the search moves when the last has."""
        self._offers[sequence] = choices
        if len(self._offers) < len(self.sequences):
            return []
        if failure := self._rules.failure(self):
            return failure
        self._select()
        if self._live and not self._settled():
            return self._agreed_prefix()
        self.finished = True
        if len(self._ended) < self._settings.returned:
            if self._rules.constraint and self._ended:
                found = f"the format left the search only {len(self._ended)} answers"
                return Failure(self, f"{found}; lower num_sequences", invalid=True)
            return Failure(self, NO_TOKEN)
        return [
            Update(self, index, self._sent, beam.choices[self._sent :], beam.finish, beam.score)
            for index, beam in enumerate(self._ended[: self._settings.returned])
        ]

    def _select(self) -> None:
        candidates = [
            (beam.score + choice.score, beam, sequence, choice)
            for beam, sequence in zip(self._live, self.sequences, strict=True)
            for choice in self._offers[sequence]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        length = len(self._live[0].choices) + 1
        self._live, self.sequences, self._offers = [], [], {}
        for rank, (score, parent, sequence, choice) in enumerate(candidates):
            if finish := self._rules.finish(choice.token, length):
                if rank < self.width:
                    score = self._penalised(score, length)
                    self._ended.append(_Beam([*parent.choices, choice], score, finish))
            elif len(self._live) < self.width:
                self._live.append(_Beam([*parent.choices, choice], score))
                self.sequences.append(sequence.fork(choice.token))
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[: self.width]

    def _penalised(self, score: float, length: int) -> float:
        return float(score / length**self._settings.length_penalty)

    def _settled(self) -> bool:
        if len(self._ended) < self.width:
            return False
        best = self._live[0]
        hope = self._penalised(best.score, len(best.choices))
        return self._settings.early_stopping or hope <= self._ended[-1].score

    def _agreed_prefix(self) -> list[Update]:
        """Whatever is returned descends from these beams, so what they share is final."""
        beams = [*self._live, *self._ended[: self._settings.returned]]
        start, agreed = self._sent, []
        for column in zip(*(beam.choices[start:] for beam in beams), strict=False):
            if any(choice.token != column[0].token for choice in column):
                break
            agreed.append(column[0])
        self._sent += len(agreed)
        returned = range(self._settings.returned) if agreed else ()
        return [Update(self, index, start, agreed) for index in returned]
