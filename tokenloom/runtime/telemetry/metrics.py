"""A process's metrics, as plain numbers that cost next to nothing until they are scraped.

One thread writes each metric. Label values come last in every call, in the declared order.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Labels = tuple[str, ...]
MODEL = "model_name"
SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.4, 0.6),
    *(1.0, 1.5, 2.5, 4.0, 6.0, 10.0, 15.0, 25.0, 40.0, 60.0, 120.0, 300.0, 600.0),
)


class Metric:
    def __init__(self, name: str, meaning: str, *labels: str):
        self.name = f"tokenloom:{name}"
        self.meaning = meaning
        self.labels = labels
        DECLARED[self.name] = self


DECLARED: dict[str, Metric] = {}


class Counter(Metric):
    def __init__(self, name: str, meaning: str, *labels: str):
        super().__init__(name, meaning, *labels)
        self.values: defaultdict[Labels, float] = defaultdict(float)

    def add(self, amount: float, *labels: str) -> None:
        """Add 0 as soon as the labels are known: a rate misses the step that starts a series."""
        self.values[labels] += amount


class Gauge(Metric):
    """Read at each scrape, on the scrape's thread: `read` must copy what it iterates over."""

    def __init__(
        self, name: str, meaning: str, *labels: str, read: Callable[[], Mapping[Labels, float]]
    ):
        super().__init__(name, meaning, *labels)
        self.read = read


@dataclass
class Buckets:
    counts: list[int]  # Not cumulative. The last is for values past every bound.
    total: float = 0.0


class Histogram(Metric):
    def __init__(self, name: str, meaning: str, *labels: str, bounds: Sequence[float] = SECONDS):
        super().__init__(name, meaning, *labels)
        self.bounds = bounds
        self.values: defaultdict[Labels, Buckets] = defaultdict(
            lambda: Buckets([0] * (len(bounds) + 1))
        )

    def observe(self, value: float, *labels: str, times: int = 1) -> None:
        buckets = self.values[labels]
        buckets.counts[bisect_left(self.bounds, value)] += times
        buckets.total += value * times
