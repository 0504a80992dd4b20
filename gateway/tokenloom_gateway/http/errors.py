"""A RequestError as OpenAI's API would report it."""

import math
from collections.abc import Mapping
from typing import Any

from grpc import StatusCode

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.admission.errors import ContextLengthError, FieldError

_KINDS: dict[StatusCode, tuple[int, str | None]] = {
    StatusCode.INVALID_ARGUMENT: (400, None),
    StatusCode.FAILED_PRECONDITION: (400, None),
    StatusCode.UNAUTHENTICATED: (401, "invalid_api_key"),
    StatusCode.NOT_FOUND: (404, "model_not_found"),
    StatusCode.DEADLINE_EXCEEDED: (408, None),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    StatusCode.INTERNAL: (500, None),
    StatusCode.UNAVAILABLE: (503, None),
}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class HttpError(RequestError):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        reason: str | None = None,
        retry_after: float | None = None,
    ):
        codes = (code for code, (each, _) in _KINDS.items() if each == status)
        super().__init__(next(codes, StatusCode.INVALID_ARGUMENT), message, retry_after)
        self.status = status
        self.param = param
        self.reason = reason

    @classmethod
    def of(
        cls, error: RequestError, names: Mapping[str, str] = {}, suffix: str = ""
    ) -> "HttpError":
        """`names` gives the parameter for each field of the gRPC request that has another name."""
        if isinstance(error, HttpError):
            return error
        status, reason = _KINDS.get(error.code, (500, None))
        param, message = (
            error.in_terms_of(names) if isinstance(error, FieldError) else (None, error)
        )
        if isinstance(error, ContextLengthError):
            reason = "context_length_exceeded"
        if status == 429 and error.retry_after is None:  # It is too large ever to be taken.
            status, reason = 400, None
        translated = cls(status, f"{message}{suffix}", param, reason, error.retry_after)
        translated.code = error.code
        return translated

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.reason}
        return {"error": error}

    @property
    def headers(self) -> dict[str, str]:
        """Besides the standard ones, the two that OpenAI's libraries obey."""
        if self.retry_after is not None:
            return {
                "Retry-After": str(math.ceil(self.retry_after)),
                "Retry-After-Ms": str(round(self.retry_after * 1000)),
            }
        challenge = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return {"X-Should-Retry": "false"} | challenge


def bad_value(param: str, problem: str) -> HttpError:
    return HttpError(400, f"{param} {problem}", param, "invalid_value")


def missing(param: str) -> HttpError:
    return HttpError(400, f"{param} is required", param, "missing_required_parameter")


def unsupported(param: str, detail: str = "; remove it") -> HttpError:
    return HttpError(400, f"{param} is not supported{detail}", param, "unsupported_parameter")
