"""How likely a row's draft tokens are to be accepted, by its own record and the worker's."""

from bisect import bisect_right
from dataclasses import dataclass

from tokenloom_model.speculation.lookup import LONG_MATCH, Lookup

# Matches are classed by length. Each class has its shortest, and a chance to start from.
_CLASSES = {1: 0.2, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 8: 0.8, 12: 0.88, LONG_MATCH: 0.94}
_CLASS_OF = [bisect_right(list(_CLASSES), length) - 1 for length in range(LONG_MATCH + 1)]
_DRAFTER_CHANCE = 0.85  # Hopeful, since a drafter is judged only when it is used.

_PRIOR_WEIGHT = 8  # How many outcomes a prior counts as.
# What is left of a record after another outcome, and of a drafter's after each step.
_ROW_MEMORY, _ROW_FADE = 0.97, 0.995
_WORKER_MEMORY, _WORKER_FADE = 0.995, 0.9995


@dataclass(slots=True)
class _Tally:
    hits: float = 0.0
    tries: float = 0.0

    def add(self, hit: bool, kept: float) -> None:
        self.hits = self.hits * kept + hit
        self.tries = self.tries * kept + 1

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.tries *= kept

    def chance(self, prior: float) -> float:
        return (self.hits + prior * _PRIOR_WEIGHT) / (self.tries + _PRIOR_WEIGHT)


class WorkerRecord:
    """What became of the drafts of all rows of one kind. It is each new row's prior."""

    def __init__(self) -> None:
        self.lookup = [_Tally() for _ in _CLASSES]
        self.drafter = _Tally()
        self.lookup_chances = list(_CLASSES.values())
        self.drafter_chance = _DRAFTER_CHANCE

    def step(self) -> None:
        """A drafter's failures fade, so one that was given up is tried again."""
        self.drafter.fade(_WORKER_FADE)
        self.drafter_chance = self.drafter.chance(_DRAFTER_CHANCE)
        self.lookup_chances = list(map(_Tally.chance, self.lookup, _CLASSES.values()))


class RowRecord:
    def __init__(self, tokens: list[int], worker: WorkerRecord):
        self.lookup = Lookup(tokens)
        self._worker = worker
        self._lookup = [_Tally() for _ in _CLASSES]
        self._drafter = _Tally()

    def step(self) -> None:
        """Lookup is judged on every token, drafted or not, so it needs no trials to recover."""
        self._drafter.fade(_ROW_FADE)
        for matched, held in self.lookup.catch_up():
            kind = _CLASS_OF[min(matched, LONG_MATCH)]
            self._lookup[kind].add(held, _ROW_MEMORY)
            self._worker.lookup[kind].add(held, _WORKER_MEMORY)

    def lookup_gains(self, most: int, least: float) -> list[float]:
        """For each token that lookup would draft, the chance that it and all before it hold."""
        gains: list[float] = []
        gain, matched = 1.0, self.lookup.matched
        for length in range(matched, matched + most) if matched else ():
            kind = _CLASS_OF[min(length, LONG_MATCH)]
            gain *= self._lookup[kind].chance(self._worker.lookup_chances[kind])
            if gain <= least:
                break
            gains.append(gain)
        return gains

    @property
    def drafter_chance(self) -> float:
        """That of each of the drafter's tokens, if those before it were accepted."""
        return self._drafter.chance(self._worker.drafter_chance)

    def judge_drafter(self, drafted: int, accepted: int) -> None:
        for index in range(min(drafted, accepted + 1)):
            self._drafter.add(index < accepted, _ROW_MEMORY)
            self._worker.drafter.add(index < accepted, _WORKER_MEMORY)
