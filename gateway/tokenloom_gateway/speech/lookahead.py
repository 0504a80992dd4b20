"""Bounds the windows that files have under way beyond the one that each is owed."""

import asyncio
from collections import Counter
from typing import Any

from tokenloom_gateway.callers import Caller


class Lookahead:
    def __init__(self, windows: int):
        self._free = windows
        self._sequences: Counter[str] = Counter()  # By caller.

    def has_room(self, caller: Caller, sequences: int) -> bool:
        """They fill only what a key's limit leaves, and never have its next request refused."""
        return self._free > 0 and self._sequences[caller.name] + sequences <= caller.room

    def lend(self, caller: Caller, sequences: int, until: asyncio.Future[Any]) -> None:
        def give_back(_: object) -> None:
            self._free += 1
            self._sequences -= Counter({caller.name: sequences})

        self._free -= 1
        self._sequences[caller.name] += sequences
        until.add_done_callback(give_back)
