"""Attempts that wait in the gateway: those pushed before go first, then callers take turns."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Backlog(Generic[T]):
    def __init__(self) -> None:
        self._retries: OrderedDict[T, None] = OrderedDict()
        self._turns: OrderedDict[str, OrderedDict[T, None]] = OrderedDict()
        self._callers: dict[T, str] = {}

    def __len__(self) -> int:
        return len(self._retries) + len(self._callers)

    def __iter__(self) -> Iterator[T]:
        return iter([*self._retries, *self._callers])

    def add(self, item: T, caller: str) -> None:
        self._turns.setdefault(caller, OrderedDict())[item] = None
        self._callers[item] = caller

    def add_retry(self, item: T) -> None:
        self._retries[item] = None

    def peek(self) -> T:
        return next(iter(self._retries or next(iter(self._turns.values()))))

    def pop(self) -> T:
        item = self.peek()
        if item in self._callers:
            self._turns.move_to_end(self._callers[item])
        self.discard(item)
        return item

    def discard(self, item: T) -> None:
        self._retries.pop(item, None)
        if (caller := self._callers.pop(item, None)) is not None:
            del self._turns[caller][item]
            if not self._turns[caller]:
                del self._turns[caller]
