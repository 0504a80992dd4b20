"""Attempts that wait in the gateway: retries, then callers in turn."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import Turns

T = TypeVar("T", bound=Hashable)
_RETRIES = Caller("")


class Backlog(Generic[T]):
    def __init__(self) -> None:
        self._classes = self._retries, self._new = Turns[T](), Turns[T]()

    def __len__(self) -> int:
        return sum(map(len, self._classes))

    def __iter__(self) -> Iterator[T]:
        return iter([item for each in self._classes for item in each])

    def add(self, item: T, caller: Caller) -> None:
        self._new.add(item, caller)

    def add_retry(self, item: T) -> None:
        self._retries.add(item, _RETRIES)

    def ahead_of(self, caller: Caller) -> int:
        """At most how many would go before this caller's next."""
        return len(self._retries) + self._new.ahead_of(caller)

    def peek(self) -> T:
        return (self._retries or self._new).peek()

    def pop(self) -> T:
        return (self._retries or self._new).pop()

    def discard(self, item: T) -> None:
        for each in self._classes:
            each.discard(item)
