"""Makes a method's calls: where each goes, by what deadline, its errors, and when to retry."""

import contextlib
import random
import sys
import time
from collections.abc import Coroutine, Iterator
from typing import Any

import grpc

from tokenloom.client.gateways import Gateways
from tokenloom.client.results import TokenloomError
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

_FOREVER = 1e8  # gRPC overflows on timeouts far above this, and takes them for long past.
_ROUNDING = 0.002  # It keeps time in milliseconds.
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_SERVED_SECONDS = 15.0  # Longer than it takes to notice that a gateway does not answer.
# What gRPC itself says of a broken connection, or of a call that reached a server as it stopped.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED)


class Deadline:
    """One timeout over all the calls that a method makes."""

    def __init__(self, timeout: float | None):
        self._end = None if timeout is None or timeout > _FOREVER else time.monotonic() + timeout

    @property
    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)

    @property
    def passed(self) -> bool:
        return self._end is not None and time.monotonic() > self._end - _ROUNDING


def traceparent() -> tuple[tuple[str, str], ...]:
    """Metadata that joins a call to the current OpenTelemetry span, if the program has one."""
    trace = sys.modules.get("opentelemetry.trace")
    if not trace or not (span := trace.get_current_span().get_span_context()).is_valid:
        return ()
    return (("traceparent", f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"),)


class Retries:
    """Tries until the deadline, or until nothing has got through for the `retry_timeout`."""

    def __init__(self, gateways: Gateways, timeout: float | None):
        self.deadline = Deadline(timeout)
        self._gateways = gateways
        self._metadata = gateways.metadata + traceparent()
        self._called, self._called_at = 0, time.monotonic()
        self._failures = 0
        self._stuck_since: float | None = None

    def call(self, method: str, request: Any, stub: type = GenerationServiceStub) -> Any:
        self._called, self._called_at = self._gateways.current, time.monotonic()
        start = getattr(self._gateways.stub(stub, self._called), method)
        return start(request, timeout=self.deadline.left, metadata=self._metadata)

    def progressed(self) -> None:
        self._gateways.reached = True
        self._failures, self._stuck_since = 0, None

    def pause_for(self, hint: float | None) -> float | None:
        """Seconds to wait after a refusal with this hint, or None to give up."""
        if hint is None or self._gateways.closed:
            return None
        now = time.monotonic()
        self._stuck_since = self._stuck_since or now
        left = self._stuck_since + self._gateways.retry_timeout - now
        if (until_deadline := self.deadline.left) is not None:
            left = min(left, until_deadline)
        # Jitter, so that callers who were refused together do not come back together.
        return min(hint * random.uniform(1, 1.5), (hint + left) / 2) if hint < left else None

    def pause_after(self, error: TokenloomError) -> float:
        """Seconds to wait after a failed call, before the next gateway is tried; or raises it."""
        if (hint := error.retry_after) is None or error.prompt_index is not None:
            raise error
        if time.monotonic() - self._called_at > _SERVED_SECONDS:
            self.progressed()  # A unary call shows no other sign that it got through.
        gateways = self._gateways
        gateways.keep_connecting(self._called)
        self._failures += 1
        gateways.current = (self._called + 1) % len(gateways.channels)
        # Only a gateway gives a call an id.
        gateways.reached |= (
            bool(error.request_id) or error.code is grpc.StatusCode.RESOURCE_EXHAUSTED
        )
        if (repeats := self._failures - len(gateways.channels)) > 0:
            if not gateways.reached:  # More likely a wrong address than an outage.
                raise error
            hint = max(hint, min(_FIRST_PAUSE * repeats**2, _LONGEST_PAUSE))
        if (pause := self.pause_for(hint)) is None:
            raise error
        return pause


@contextlib.contextmanager
def translated_errors(deadline: Deadline) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        # gRPC's asyncio side reports a deadline that interrupts a write as INTERNAL.
        if error.code() is grpc.StatusCode.INTERNAL and deadline.passed:
            raise TokenloomError(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        failure = TokenloomError(error.code(), error.details() or "", None, _pushback(error))
        failure.request_id = _trailer(error, "x-request-id") or ""
        raise failure from None


def _trailer(error: grpc.RpcError, name: str) -> str | None:
    trailers: Any = error.trailing_metadata() or ()
    return next((value for key, value in trailers if key == name), None)


def _pushback(error: grpc.RpcError) -> float | None:
    if (value := _trailer(error, "grpc-retry-pushback-ms")) is not None:
        return int(value) / 1000 if value.isdigit() else None
    return 0 if error.code() in _BROKEN else None


def _now(finished: Coroutine[Any, Any, Any]) -> Any:
    """Awaiting would be too late, and a call that is done has these at hand."""
    try:
        finished.send(None)
    except StopIteration as end:
        return end.value
    return None


@contextlib.contextmanager
def kept_status(call: Any) -> Iterator[None]:
    """Keeps the gateway's status of an asyncio call that was still sending. Enter it at once.

    grpc.aio replaces that status with INTERNAL when the write in flight then fails, and runs the
    call's done callbacks in between.
    """
    statuses: list[grpc.aio.AioRpcError] = []

    def keep(_: object) -> None:
        parts = call.code(), call.initial_metadata(), call.trailing_metadata(), call.details()
        statuses.append(grpc.aio.AioRpcError(*map(_now, parts)))

    call.add_done_callback(keep)
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if not statuses or statuses[0].code() is not grpc.StatusCode.OK:
            raise (statuses or [error])[0] from None
