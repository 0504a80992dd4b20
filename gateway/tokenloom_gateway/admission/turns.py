"""A queue and a semaphore that serve callers round robin, wherever a gateway makes them wait."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable, Iterator
from typing import Generic, TypeVar

from tokenloom_gateway.admission.callers import Caller

T = TypeVar("T", bound=Hashable)


class FairQueue(Generic[T]):
    """Round robin over callers, and within a caller over its connections.

    So more connections gain a host nothing, and the clients behind one proxy still take turns.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[str, OrderedDict[str, OrderedDict[T, None]]] = OrderedDict()
        self._callers: dict[T, Caller] = {}

    def __len__(self) -> int:
        return len(self._callers)

    def __iter__(self) -> Iterator[T]:
        return iter(self._callers)

    def add(self, item: T, caller: Caller) -> None:
        connections = self._queues.setdefault(caller.name, OrderedDict())
        connections.setdefault(caller.connection, OrderedDict())[item] = None
        self._callers[item] = caller

    def ahead_of(self, caller: Caller) -> int:
        """At most how many would go before this caller's next."""
        connections = self._queues.get(caller.name) or OrderedDict()
        turns = (len(connections.get(caller.connection, ())) + 1) * max(len(connections), 1)
        return min(len(self), turns * len(self._queues))

    def peek(self) -> T:
        connections = next(iter(self._queues.values()))
        return next(iter(next(iter(connections.values()))))

    def pop(self) -> T:
        caller = self._callers[item := self.peek()]
        self._queues.move_to_end(caller.name)
        self._queues[caller.name].move_to_end(caller.connection)
        self.discard(item)
        return item

    def discard(self, item: T) -> None:
        if caller := self._callers.pop(item, None):
            connections = self._queues[caller.name]
            del connections[caller.connection][item]
            if not connections[caller.connection]:
                del connections[caller.connection]
            if not connections:
                del self._queues[caller.name]


class FairSemaphore:
    """A semaphore for which callers take turns."""

    def __init__(self, count: int):
        self._free = count
        self._waiting = FairQueue[asyncio.Future[None]]()

    @contextlib.asynccontextmanager
    async def held(self, caller: Caller) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.add(granted, caller)
        try:
            self._grant()
            await granted
            yield
        finally:
            self._waiting.discard(granted)
            if granted.done() and not granted.cancelled():
                self._free += 1
                self._grant()

    def _grant(self) -> None:
        while self._free and self._waiting:
            if not (granted := self._waiting.pop()).cancelled():
                self._free -= 1
                granted.set_result(None)
