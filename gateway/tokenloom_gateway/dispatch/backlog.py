"""Attempts that wait in the gateway: retries, then callers in turn."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class _Turns(Generic[T]):
    def __init__(self) -> None:
        self._lines: OrderedDict[str, OrderedDict[T, None]] = OrderedDict()
        self.callers: dict[T, str] = {}

    def add(self, item: T, caller: str) -> None:
        self._lines.setdefault(caller, OrderedDict())[item] = None
        self.callers[item] = caller

    def ahead_of(self, caller: str) -> int:
        turns = len(self._lines.get(caller, ())) + 1
        return min(len(self.callers), turns * len(self._lines))

    def peek(self) -> T:
        return next(iter(next(iter(self._lines.values()))))

    def pop(self) -> T:
        self._lines.move_to_end(self.callers[item := self.peek()])
        self.discard(item)
        return item

    def discard(self, item: T) -> None:
        if (caller := self.callers.pop(item, None)) is not None:
            del self._lines[caller][item]
            if not self._lines[caller]:
                del self._lines[caller]


class Backlog(Generic[T]):
    def __init__(self) -> None:
        self._classes = self._retries, self._new = _Turns[T](), _Turns[T]()

    def __len__(self) -> int:
        return sum(len(each.callers) for each in self._classes)

    def __iter__(self) -> Iterator[T]:
        return iter([item for each in self._classes for item in each.callers])

    def add(self, item: T, caller: str) -> None:
        self._new.add(item, caller)

    def add_retry(self, item: T) -> None:
        self._retries.add(item, "")

    def ahead_of(self, caller: str) -> int:
        """At most how many would go before this caller's next."""
        return len(self._retries.callers) + self._new.ahead_of(caller)

    def peek(self) -> T:
        return self._next().peek()

    def pop(self) -> T:
        return self._next().pop()

    def discard(self, item: T) -> None:
        for each in self._classes:
            each.discard(item)

    def _next(self) -> _Turns[T]:
        return self._retries if self._retries.callers else self._new
