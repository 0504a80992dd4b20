"""A public call, over gRPC or HTTP: its id, its caller's trace, and how it ended."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.telemetry import logs
from tokenloom.runtime.telemetry.metrics import Counter

ID_HEADER = "x-request-id"
# Any other status may come with a message that quotes what the caller sent.
_OUR_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)
_CALLS = Counter("calls_total", "Calls that have ended, by gRPC status.", "code")
_log = logging.getLogger(logs.REQUESTS)

for _code in (grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED, *_OUR_FAULTS):
    _CALLS.add(0, _code.name)


def _new_id() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Call:
    traceparent: str = ""
    id: str = field(default_factory=_new_id)
    _requests: set[str] = field(default_factory=set)  # Only ever the first.

    def next_request_id(self) -> str:
        """The first request has the call's own id. Most calls have no other."""
        if self._requests:
            return _new_id()
        self._requests.add(self.id)
        return self.id


_current: ContextVar[Call | None] = ContextVar("call", default=None)


def current() -> Call:
    return _current.get() or Call()


def join_trace(traceparent: str) -> None:
    """Gives the current task's requests a trace other than their call's."""
    if traceparent:
        _current.set(replace(current(), traceparent=traceparent))


def outcome(error: BaseException | None) -> tuple[str, str]:
    """The name of the status, and the error's message if it is ours to answer for."""
    if isinstance(error, RequestError):
        return error.code.name, str(error) if error.code in _OUR_FAULTS else ""
    if isinstance(error, asyncio.CancelledError | GeneratorExit | ConnectionError):
        return "CANCELLED", ""
    return ("INTERNAL", type(error).__name__) if error else ("OK", "")


@contextlib.contextmanager
def observed(call: Call) -> Iterator[None]:
    """Enter it in the call's own task."""
    _current.set(call)
    logs.context.set({"request_id": call.id})
    code, problem = outcome(None)
    try:
        yield
    except BaseException as error:
        code, problem = outcome(error)
        raise
    finally:
        _CALLS.add(1, code)
        if code != "OK" and not call._requests:  # A request logs its own end.
            fields = {"code": code} | ({"error": problem} if problem else {})
            _log.info("call %s: %s", call.id, code, extra={"fields": fields})
