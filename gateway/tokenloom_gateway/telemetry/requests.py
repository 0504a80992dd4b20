"""The record of one request of any kind, which ends as metrics, a span and a log line."""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from tokenloom.runtime.telemetry import logs, tracing
from tokenloom.runtime.telemetry.metrics import MODEL, Counter, Histogram
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.telemetry import calls

_ENDED = Counter("requests_total", "Requests that have ended, by gRPC status.", MODEL, "code")
_FINISHED = Counter(
    "request_success_total", "Generated outputs that finished.", MODEL, "finished_reason"
)
_FIRST_TOKEN = Histogram("time_to_first_token_seconds", "From arrival to the first token.", MODEL)
_NEXT_TOKEN = Histogram("inter_token_latency_seconds", "From one token to the next.", MODEL)
_WHOLE = Histogram("e2e_request_latency_seconds", "From arrival to a whole answer.", MODEL)
_QUEUED = Histogram("request_queue_time_seconds", "From being queued to a worker's claim.", MODEL)
_FAILOVERS = Counter(
    "failovers_total", "Rows moved as their worker was lost, drained or stalled.", MODEL, "cause"
)
_REASONS = {
    number: name.removeprefix("FINISH_REASON_").lower() for name, number in pb.FinishReason.items()
}
_log = logging.getLogger(logs.REQUESTS)


@dataclass(eq=False)
class Record:
    id: str = ""
    span: tracing.Span = tracing.UNTRACED
    model: str = ""  # Only a name that is served, so that callers cannot make up labels.
    usage: pb.Usage | None = None  # Set: it is answered, even if its stream is then closed.
    failovers: int = 0
    timed: bool = True  # Bulk work waits by design, and live audio takes as long as its speaker.
    _arrived: float = field(default_factory=time.monotonic)
    _first_token: float = 0.0
    _last_token: float = 0.0

    def generated(self, tokens: int) -> None:
        """For each delta that has any: the most that one of its outputs has."""
        now = time.monotonic()
        if not self._first_token:
            self._first_token = now
            self.observe(_FIRST_TOKEN, now - self._arrived)
            self.span.note("first token")
        elif self.timed:  # Tokens that came together share the wait.
            _NEXT_TOKEN.observe((now - self._last_token) / tokens, self.model, times=tokens)
        self._last_token = now

    def finished(self, output: pb.Output) -> None:
        _FINISHED.add(1, self.model, _REASONS[output.finish_reason])

    def failed_over(self, cause: str) -> None:
        self.failovers += 1
        _FAILOVERS.add(1, self.model, cause)

    def observe(self, latency: Histogram, seconds: float) -> None:
        if self.timed:
            latency.observe(seconds, self.model)

    def _end(self, kind: str, call_id: str, error: BaseException | None) -> None:
        seconds = time.monotonic() - self._arrived
        code, problem = calls.outcome(None if self.usage else error)
        _ENDED.add(1, self.model, code)
        if code == "OK":
            self.observe(_WHOLE, seconds)
        if not (self.span.traceparent or _log.isEnabledFor(logging.INFO)):
            return
        facts: dict[str, str | int | float] = {"request_id": self.id, "call_id": call_id}
        facts |= {"model": self.model, "code": code, "failovers": self.failovers}
        if self.usage:
            names = pb.Usage.DESCRIPTOR.fields_by_name
            facts |= {name: getattr(self.usage, name) for name in names}
        self.span.end({f"tokenloom.{name}": value for name, value in facts.items()}, problem)
        facts |= {"kind": kind, "seconds": round(seconds, 4)}
        if self._first_token:
            facts["first_token_seconds"] = round(self._first_token - self._arrived, 4)
        facts |= {k: v for k, v in (("error", problem), ("trace_id", self.span.trace_id)) if v}
        _log.info("%s %s: %s in %.3f s", kind, self.id, code, seconds, extra={"fields": facts})


class Wait:
    """One row's time in the queue."""

    def __init__(self, record: Record):
        self._model, self._since = record.model, time.monotonic()
        self._span = tracing.child_span("queue", record.span.traceparent)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def end(self, timed: bool) -> None:
        self._span.end()
        if timed:
            _QUEUED.observe(self.seconds, self._model)


_current: ContextVar[Record | None] = ContextVar("request", default=None)


def current() -> Record:
    """The request that this task serves. Outside of one, a record that nobody reads."""
    return _current.get() or Record()


def start_series(model: str) -> None:
    for code in ("OK", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "INTERNAL"):
        _ENDED.add(0, model, code)
    for cause in ("lost", "drained", "stalled"):
        _FAILOVERS.add(0, model, cause)
    for histogram in (_FIRST_TOKEN, _NEXT_TOKEN, _WHOLE, _QUEUED):
        histogram.observe(0, model, times=0)


@contextlib.contextmanager
def observed(kind: str) -> Iterator[Record]:
    """Nothing is reset at the end, since a generator may be closed from another task."""
    call = calls.current()
    record = Record(call.next_request_id(), tracing.request_span(kind, call.traceparent))
    _current.set(record)
    logs.context.set({"request_id": record.id})
    try:
        yield record
    except BaseException as error:
        record._end(kind, call.id, error)
        raise
    record._end(kind, call.id, None)
