"""Runs engines in turn on the same work and prints how they compare."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, Protocol

OURS = "Tokenloom"
MARGIN = 1.3


class Engine(Protocol):
    def timed(self, method: str, job: Any) -> tuple[float, Any]: ...


# An engine that can be set up in several ways is credited, each round, with its fastest.
Engines = Mapping[str, Sequence[Engine]]


class Rounds:
    """A set-up of one of the `rivals` stops after the first round if the fastest of them beat it
    by more than MARGIN."""

    def __init__(
        self,
        engines: Engines,
        method: str,
        make_job: Callable[[], Any],
        count: int,
        rivals: Iterable[str] = (),
    ):
        self.jobs = [make_job() for _ in range(count)]
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.results: dict[str, list[Any]] = defaultdict(list)
        self._rivals = list(rivals)
        entrants = [(name, setup) for name, setups in engines.items() for setup in setups]
        times = self._run(entrants, method, self.jobs[0])
        limit = MARGIN * min((self.seconds[name][0] for name in self._rivals), default=0)
        entrants = [
            (name, setup)
            for (name, setup), seconds in zip(entrants, times, strict=True)
            if name not in self._rivals or seconds <= limit
        ]
        for job in self.jobs[1:]:
            self._run(entrants, method, job)

    def _run(self, entrants: list[tuple[str, Engine]], method: str, job: Any) -> list[float]:
        runs, times = defaultdict(list), []
        for name, setup in entrants:
            time.sleep(0.3)  # The last engine's threads stop spinning.
            runs[name].append(run := setup.timed(method, job))
            times.append(run[0])
        for name, own in runs.items():
            seconds, results = min(own, key=lambda run: run[0])
            self.seconds[name].append(seconds)
            self.results[name] += results
        return times

    def rate(self, name: str, work: float) -> str:
        return spread([work / seconds for seconds in self.seconds[name]]) if self.ran(name) else ""

    def ran(self, name: str) -> bool:
        return name in self.seconds

    def speed_up(self, peer: str, ours: str = OURS) -> str:
        return ratio(self.seconds[peer], self.seconds[ours][: len(self.seconds[peer])])

    def lead(self, ours: str = OURS) -> str:
        """Against whichever rival was the fastest in each round."""
        if not self._rivals:
            return ""
        rivals = [self.seconds[name] for name in self._rivals]
        fastest = [min(own[at] for own in rivals if at < len(own)) for at in range(len(self.jobs))]
        return ratio(fastest, self.seconds[ours])

    def matches(self, judge: str, name: str = OURS) -> list[bool]:
        """For each row that both ran, whether they gave the same."""
        pairs = zip(self.results[name], self.results[judge], strict=False)
        return [found == expected for found, expected in pairs]

    def agreement(self, judge: str, name: str = OURS) -> str:
        return share(self.matches(judge, name))


def share(matches: Sequence[bool]) -> str:
    return f"{sum(matches)}/{len(matches)}" if matches else ""


def spread(values: Sequence[float], form: str = ".0f", unit: str = "") -> str:
    """The median and, if there are several, the range."""
    bounds = f" ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{unit}{bounds}"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    return spread([a / b for a, b in zip(above, below, strict=True)], ".2f", "x")


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
