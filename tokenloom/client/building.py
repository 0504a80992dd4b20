"""Makes messages from a caller's values, with errors that name the one at fault."""

import json
from collections.abc import Mapping
from typing import Any

import grpc

from tokenloom.client.results import TokenloomError


def invalid(problem: str) -> TokenloomError:
    return TokenloomError(grpc.StatusCode.INVALID_ARGUMENT, problem)


def build(kind: type[Any], **fields: Any) -> Any:
    """Protobuf's own errors do not say which field is at fault."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            raise invalid(f"{name} cannot be {repr(value)[:80]}: {error}") from None
    return message


def json_text(name: str, value: Any) -> str:
    try:
        plain = dict(value) if isinstance(value, Mapping) else value
        return json.dumps(plain, separators=(",", ":"), ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise invalid(f"{name} cannot be written as JSON: {error}") from None
