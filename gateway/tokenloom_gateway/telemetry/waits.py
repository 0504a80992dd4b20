"""Follows each attempt from the moment it is queued until a worker has it."""

import time
from collections import Counter as Tally
from typing import NamedTuple

from tokenloom.runtime.telemetry import tracing
from tokenloom.runtime.telemetry.metrics import MODEL, Counter, Histogram
from tokenloom_gateway.dispatch.attempts import Attempt
from tokenloom_gateway.telemetry import requests

_WAIT = Histogram("request_queue_time_seconds", "From being queued to a worker's claim.", MODEL)
_FAILOVERS = Counter(
    "failovers_total", "Rows queued again as their worker was lost or drained.", MODEL, "cause"
)


class _Wait(NamedTuple):
    model: str
    since: float
    span: tracing.Span


class Waits:
    def __init__(self) -> None:
        self._waits: dict[Attempt, _Wait] = {}

    def by_model(self) -> Tally[str]:
        return Tally(wait.model for wait in list(self._waits.values()))

    def begin(self, attempt: Attempt) -> None:
        record = attempt.job.record
        attempt.row.traceparent = record.span.traceparent
        span = tracing.child_span("queue", record.span.traceparent)
        self._waits[attempt] = _Wait(record.model, time.monotonic(), span)

    def end(self, attempt: Attempt) -> None:
        """It was claimed, or is no longer wanted."""
        model, since, span = self._waits.pop(attempt)
        span.end()
        if attempt.owner and not attempt.job.bulk:
            _WAIT.observe(time.monotonic() - since, model)


def start_series(model: str) -> None:
    requests.start_series(model)
    _WAIT.observe(0, model, times=0)
    for cause in ("lost", "drained"):
        _FAILOVERS.add(0, model, cause)


def failed_over(attempt: Attempt, clean: bool) -> None:
    attempt.job.record.failovers += 1
    _FAILOVERS.add(1, attempt.job.record.model, "drained" if clean else "lost")
