"""The two failures that are expected, and so are reported without a traceback."""

import contextlib
from collections.abc import Iterator

import grpc

from tokenloom.v1 import generation_pb2

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class FatalError(Exception):
    """Ends the process with one line that names the cause."""


@contextlib.contextmanager
def fatal_os_errors(action: str) -> Iterator[None]:
    """Reports an OSError as "cannot ACTION: REASON"."""
    try:
        yield
    except OSError as error:
        raise FatalError(f"cannot {action}: {error.strerror}") from error


class RequestError(Exception):
    """Ends one request with a status. With `retry_after`, it may succeed that many seconds on."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_after: float | None = None):
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after

    @classmethod
    def from_proto(cls, error: generation_pb2.Error) -> "RequestError":
        return cls(_CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.message)

    def to_proto(self) -> generation_pb2.Error:
        error = generation_pb2.Error(code=self.code.value[0], message=str(self))
        if self.retry_after is not None:
            error.retry_after.FromMilliseconds(round(self.retry_after * 1000))
        return error


def invalid(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.INVALID_ARGUMENT, message)


def failed_precondition(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, message)


def unavailable(message: str, retry_after: float | None = None) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after)


def overloaded(message: str, retry_after: float = 1.0) -> RequestError:
    return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_after)


def quoted(value: str) -> str:
    """A caller's value as it appears in a message. gRPC drops a status of over 8 KiB."""
    return repr(value) if len(value) <= 200 else f"{value[:200]!r}..."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
