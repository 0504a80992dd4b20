"""The kinds of cache that a layer can declare, and how a model's layers share one pool of blocks.

Layers of one kind form groups that take the same room. A block holds 16 tokens for each layer of
one group, so any block can serve any group. A sequence lists its blocks by position and then by
group. Recurrent layers keep a state instead, in further blocks: see state.py.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tokenloom_model.cache.pool import BLOCK_SIZE, blocks_for

_MOST_GROUPS = 12  # More would leave fewer slots empty, and lengthen every block table.


@dataclass(frozen=True)
class Full:
    """The keys and values of every token so far."""

    def first_block(self, position: int) -> int:
        """The index of the oldest block that the token at this position attends to."""
        return 0

    def most_blocks(self, tokens: int, step_tokens: int) -> int:
        """How many a sequence of this length holds at once."""
        return blocks_for(tokens)


@dataclass(frozen=True)
class Window:
    """Those of the last `size` tokens."""

    size: int

    def first_block(self, position: int) -> int:
        return max(0, position + 1 - self.size) // BLOCK_SIZE

    def most_blocks(self, tokens: int, step_tokens: int) -> int:
        return min(blocks_for(tokens), blocks_for(self.size - 1 + step_tokens) + 1)


@dataclass(frozen=True)
class Cross:
    """Those of an encoder's output. They lie in a table of their own: the row's `Clip`."""


CacheKind = Full | Window | Cross


class Slot(NamedTuple):
    """Where a layer's keys and values lie."""

    group: int
    layer: int  # Within a block.


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[Full | Window, ...] = (Full(),)
    slots: tuple[Slot, ...] = ()  # One for each layer.
    # Set: a sequence that grows past this length needs other keys for all its tokens (LongRoPE).
    rescale_after: int | None = None
    state_blocks: int = 0  # That a recurrent state takes, for all the layers that keep one.
    turn_ends: frozenset[int] = frozenset()  # The tokens that end a message of a chat.
    step_tokens: int = 2**31  # The most that a sequence grows by before it frees old blocks.

    @classmethod
    def of(
        cls,
        kinds: Sequence[CacheKind],
        rescale_after: int | None = None,
        widths: Sequence[int] | None = None,
    ) -> "CacheLayout":
        """`widths` is what a token takes in each layer, if they differ."""
        layers = list(zip(kinds, widths or [1] * len(kinds), strict=True))
        counts = Counter((kind, width) for kind, width in layers if not isinstance(kind, Cross))

        def groups_of(room: int) -> list[tuple[Full | Window, int]]:
            return [
                (kind, width)
                for (kind, width), count in counts.items()
                for _ in range(0, count, room // width)
            ]

        def cost(room: int) -> tuple[bool, int, int, int]:
            """An empty slot costs most in a full group, which grows with the sequence."""
            groups = groups_of(room)
            full = sum(kind == Full() for kind, _ in groups)
            return len(groups) > _MOST_GROUPS, full * room, len(groups) * room, len(groups)

        rooms = {width * n for (_, width), count in counts.items() for n in range(1, count + 1)}
        widest = max(width for _, width in counts)
        room = min(sorted(each for each in rooms if each >= widest), key=cost)
        groups, slots = groups_of(room), []
        seen = Counter[tuple[CacheKind, int]]()
        for kind, width in layers:
            if isinstance(kind, Cross):
                slots.append(Slot(0, seen[kind, width]))
            else:
                group, layer = divmod(seen[kind, width], room // width)
                slots.append(Slot(groups.index((kind, width)) + group, layer))
            seen[kind, width] += 1
        return cls(tuple(kind for kind, _ in groups), tuple(slots), rescale_after)

    @cached_property
    def windows(self) -> list[tuple[int, Window]]:
        """The groups that have one."""
        return [(group, kind) for group, kind in enumerate(self.groups) if isinstance(kind, Window)]

    @property
    def without_windows(self) -> "CacheLayout":
        """The same places, for a sequence that frees none of them before it ends."""
        return replace(self, groups=(Full(),) * len(self.groups))

    def most_blocks(self, tokens: int) -> int:
        return sum(kind.most_blocks(tokens, self.step_tokens) for kind in self.groups)

    def peak_blocks(self, tokens: int) -> int:
        """With a sequence's state, and the one that it reads in order to write that."""
        return self.most_blocks(tokens) + 2 * self.state_blocks

    def rescales(self, tokens: int) -> bool:
        return self.rescale_after is not None and tokens > self.rescale_after


ONE_GROUP = CacheLayout()
