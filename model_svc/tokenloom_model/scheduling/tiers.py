"""The rows of each priority, and the watch that keeps bulk rows from starving."""

from collections import OrderedDict
from collections.abc import Iterator

from tokenloom_model.scheduling.rows import Row

BULK_PATIENCE = 32  # Steps that bulk work may go without progress before it is given some.


class Tier:
    """Every running row is older than every waiting one."""

    def __init__(self) -> None:
        self.running: OrderedDict[Row, None] = OrderedDict()
        self.waiting: OrderedDict[Row, None] = OrderedDict()

    def __iter__(self) -> Iterator[Row]:
        yield from self.running
        yield from self.waiting

    def __contains__(self, row: Row) -> bool:
        return row in self.running or row in self.waiting

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)


class StarvationWatch:
    """Follows the oldest bulk row. Recomputing what it lost to a preemption is not progress."""

    def __init__(self) -> None:
        self._row: Row | None = None
        self._furthest = 0
        self._stalled_steps = 0

    def starved(self, bulk: Tier) -> Row | None:
        """Call it once a step."""
        row = next(iter(bulk), None)
        reached = max(sequence.computed for sequence in row.sequences) if row else 0
        if row is self._row and reached <= self._furthest:
            self._stalled_steps += 1
        else:
            self._row, self._furthest, self._stalled_steps = row, reached, 0
        return row if self._stalled_steps >= BULK_PATIENCE else None
