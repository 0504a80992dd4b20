"""A thread for one call's blocking work."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class CallThread:
    """Runs things in order, so clean-up waits for a step that a cancelled call left running."""

    def __init__(self) -> None:
        self.clean_up = contextlib.ExitStack()
        self._executor = ThreadPoolExecutor(1, "audio")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.submit(self.clean_up.close)
        self._executor.shutdown(wait=False)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.wrap_future(self._executor.submit(work, *arguments))
