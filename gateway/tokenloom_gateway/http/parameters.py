"""Reads a request's JSON by type. Whatever is left unread is refused by name."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from tokenloom.runtime.errors import quoted
from tokenloom_gateway.http.errors import bad_value, missing, unsupported

T = TypeVar("T")
_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
_LARGEST_COUNT = 2**32 - 1
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return _KINDS[type(value)]
    return quoted(value) if isinstance(value, str) else json.dumps(value)[:50]


def checked(name: str, value: Any, kind: type[T]) -> T:
    if kind is float and type(value) is int:
        with contextlib.suppress(OverflowError):
            value = float(value)
    elif kind is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise bad_value(name, f"is {shown(value)}; it must be {_KINDS[kind]}")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise bad_value(name, "holds half of a surrogate pair, which is not text") from None
    return value


def checked_count(name: str, value: Any) -> int:
    if not 0 <= (count := checked(name, value, int)) <= _LARGEST_COUNT:
        problem = "must not be negative" if count < 0 else "is too large"
        raise bad_value(name, f"is {shown(count)}, and {problem}")
    return count


def checked_ids(name: str, values: list[Any]) -> list[int]:
    if {*map(type, values)} == {int} and min(values) >= 0 and max(values) <= _LARGEST_COUNT:
        return values  # A million ids must not take a million calls.
    return [checked_count(f"{name}[{index}]", value) for index, value in enumerate(values)]


def checked_json(name: str, value: Any, limit: int) -> str:
    """The value as JSON again, in the caller's order. One that is far too long is not written."""
    size, pending = 0, [value]
    while pending and size <= limit:
        match pending.pop():
            case dict(members):
                pending += *members, *members.values()
            case list(items):
                pending += items
            case str(text):
                size += len(text)
            case int(number):
                size += number.bit_length() // 4
        size += 1
    try:
        if size <= limit and len(text := _ENCODER.encode(value)) <= limit:
            return checked(name, text, str)
    except RecursionError:
        raise bad_value(name, "is nested too deeply") from None
    raise bad_value(name, f"is over the limit of {limit} bytes")


class Parameters:
    """One JSON object, to be read inside a `with` block. A null is the same as no member."""

    def __init__(self, members: dict[str, Any], path: str = ""):
        self._unread = {name: value for name, value in members.items() if value is not None}
        self.given = members.keys()  # The nulls too.
        self._prefix = f"{path}." if path else ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if self._unread and not failure:
            raise unsupported(self.path(next(iter(self._unread))[:200]))

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def path(self, name: str) -> str:
        return self._prefix + name

    def any(self, name: str) -> Any:
        """For a member that is required, and may be of several types."""
        if name not in self:
            raise missing(self.path(name))
        return self._unread.pop(name)

    def need(self, name: str, kind: type[T]) -> T:
        return checked(self.path(name), self.any(name), kind)

    def get(self, name: str, kind: type[T]) -> T | None:
        return self.need(name, kind) if name in self else None

    def count(self, name: str) -> int | None:
        return checked_count(self.path(name), self.any(name)) if name in self else None

    def choice(self, name: str, *allowed: str, default: str | None = None) -> str:
        value = self.need(name, str) if name in self or not default else default
        if value not in allowed:
            detail = f" as {quoted(value)}; use one of: {', '.join(allowed)}"
            raise unsupported(self.path(name), detail)
        return value

    def only(self, name: str, *neutral: Any) -> None:
        """For what is not supported, but which clients send with a value that asks for nothing."""
        if name in self and self.any(name) not in neutral:
            raise unsupported(self.path(name), f", except as {json.dumps(neutral[0])}")

    def ignore(self, **kinds: type) -> None:
        """For what asks nothing of the answer, whatever its value."""
        for name, kind in kinds.items():
            self.get(name, kind)

    def nested(self, name: str) -> "Parameters":
        return Parameters(self.get(name, dict) or {}, self.path(name))


def objects(name: str, values: list[Any]) -> Iterator[Parameters]:
    for index, value in enumerate(values):
        yield Parameters(checked(f"{name}[{index}]", value, dict), f"{name}[{index}]")
