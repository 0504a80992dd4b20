"""Runs engines in turn on the same work and prints how they compare."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, Protocol

OURS = "Tokenloom"


class Engine(Protocol):
    def timed(self, method: str, job: Any) -> tuple[float, Any]: ...


# An engine that can be set up in several ways is credited, each round, with its fastest.
Engines = Mapping[str, Sequence[Engine]]


class Rounds:
    def __init__(self, engines: Engines, method: str, make_job: Callable[[], Any], count: int):
        self.jobs = [make_job() for _ in range(count)]
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.results: dict[str, list[Any]] = defaultdict(list)
        for job in self.jobs:
            for name, setups in engines.items():
                runs = []
                for setup in setups:
                    time.sleep(0.3)  # The last engine's threads stop spinning.
                    runs.append(setup.timed(method, job))
                seconds, results = min(runs, key=lambda run: run[0])
                self.seconds[name].append(seconds)
                self.results[name] += results

    def rate(self, name: str, work: float) -> str:
        return f"{work / median(self.seconds[name]):.0f}"

    def speed_up(self, peer: str) -> str:
        return ratio(self.seconds[peer], self.seconds[OURS])

    def agreement(self, peer: str) -> str:
        pairs = list(zip(self.results[OURS], self.results[peer], strict=True))
        return f"{sum(ours == theirs for ours, theirs in pairs)}/{len(pairs)}"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
