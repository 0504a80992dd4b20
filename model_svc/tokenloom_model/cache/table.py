"""What the scheduler needs to know of anything that holds blocks."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, MutableSequence
from functools import partial
from typing import TypeAlias

from tokenloom_model.cache.pool import BlockPool, Owner

NO_BLOCK = -1  # In place of a block that has left its window.

Ints: TypeAlias = "array[int]"  # Of 32 bits, so that a runner copies them without converting each.
ints = partial(array, "i")


class BlockTable(ABC):
    blocks: MutableSequence[int]

    @property
    def held(self) -> list[int]:
        return [block for block in self.blocks if block != NO_BLOCK]

    @property
    @abstractmethod
    def blocks_to_come(self) -> int:
        """How many more it will hold once all its known tokens are computed."""

    @abstractmethod
    def shareable_keys(self, pool: BlockPool) -> list[bytes]:
        """The names of those of its blocks that another table may fill for it."""

    def admit(self, pool: BlockPool, owner: Owner) -> None:  # noqa: B027 (optional)
        """Takes the blocks that it needs from the start, if it does not take them step by step."""

    @abstractmethod
    def release(self, pool: BlockPool) -> None:
        """Gives up its blocks, and with them all its progress."""


def blocks_to_start(pool: BlockPool, tables: Iterable[BlockTable]) -> int:
    """How many available blocks it takes to fill tables that hold none yet."""
    own, shareable = 0, set()
    for table in tables:
        shareable.update(keys := table.shareable_keys(pool))
        own += table.blocks_to_come - len(keys)
    return own + sum(not pool.references(pool.find(key)) for key in shareable)
