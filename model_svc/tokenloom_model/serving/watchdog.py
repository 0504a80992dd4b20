"""Tells an engine that is stuck inside a step from one that is only slow."""

TICK_SECONDS = 0.25
_LEAST_PATIENCE = 5.0
_TIMES_SLOWEST = 4
_LEAST_STALL, _TIMES_RECENT = 1.0, 2
_FADING = 0.99  # For each step.


class Watchdog:
    """Time is counted in ticks, so that a process which was frozen does not blame its engine."""

    def __init__(self, limit: float | None, slowest: float = 0.0):
        """With no limit, a step may take a few times as long as the slowest so far."""
        self._limit = limit
        self._slowest = self._full_step = self._recent = slowest
        self._age = 0.0

    def tick(self) -> None:
        self._age += TICK_SECONDS

    def stepped(self) -> None:
        # One long hang must not make every later one pass for a slow step.
        seconds = min(self._age, self.patience)
        self._slowest = max(self._slowest, seconds)
        self._recent = max(self._recent * _FADING, self._full_step, seconds)
        self._age = 0.0

    @property
    def patience(self) -> float:
        return self._limit or max(_LEAST_PATIENCE, _TIMES_SLOWEST * self._slowest)

    @property
    def hung(self) -> bool:
        return self._age > self.patience

    @property
    def stalled(self) -> bool:
        """Whether its rows had better be started elsewhere too."""
        return self._age > max(_LEAST_STALL, _TIMES_RECENT * self._recent)

    @property
    def late(self) -> bool:
        """Whether work taken now might wait here while another worker could do it."""
        return self._age > 1.0
