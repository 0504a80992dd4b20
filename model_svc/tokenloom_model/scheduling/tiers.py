"""The rows of each priority, and the watch that keeps bulk rows from starving."""

from collections.abc import Hashable, Iterator
from itertools import count

from tokenloom_model.scheduling.ranking import Standing, few_places, rank
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.turns import Turns

BULK_PATIENCE = 32  # Steps that bulk work may go without progress before it is given some.


class Tier:
    """A running row may hold blocks, and keeps them through steps in which it has no place."""

    def __init__(self, max_sequences: int, blocks: int) -> None:
        self.running: dict[Row, None] = {}
        self.waiting: dict[Row, None] = {}
        self.width = 0  # Of all its rows.
        self.standings: dict[Row, Standing] = {}  # Best first, as of the last `rank`.
        self.placed: list[Row] = []  # Those of them that are sure of a place.
        self.turns = Turns()
        self._limits = max_sequences, blocks
        self._callers: dict[bytes, dict[Hashable, dict[Row, int]]] = {}
        self._arrivals = count()
        self._ranked_for: int | None = None  # The places shared out, unless rows have changed.

    def __iter__(self) -> Iterator[Row]:
        yield from self.running
        yield from self.waiting

    def __contains__(self, row: Row) -> bool:
        return row in self.running or row in self.waiting

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def first(self) -> Row | None:
        """The row that ranks highest. It does so until it leaves."""
        requests = next(iter(self._callers.values()), {})
        return next(iter(next(iter(requests.values()), {})), None)

    def add(self, row: Row, running: bool = False) -> None:
        (self.running if running else self.waiting)[row] = None
        rows = self._callers.setdefault(row.caller, {}).setdefault(row.request, {})
        rows[row] = next(self._arrivals)
        self.width += row.width
        self._ranked_for = None

    def remove(self, row: Row) -> None:
        """A caller or large request whose first row leaves has had its turn, and loses ties."""
        del (self.running if row in self.running else self.waiting)[row]
        requests = self._callers[row.caller]
        rows = requests[row.request]
        led_request = next(iter(rows)) is row
        led_caller = led_request and next(iter(requests.values())) is rows
        del rows[row]
        if led_request and (not rows or len(rows) >= few_places(self._limits[0])):
            del requests[row.request]
            requests |= {row.request: rows} if rows else {}
        if led_caller:
            del self._callers[row.caller]
            self._callers |= {row.caller: requests} if requests else {}
        self.width -= row.width
        self._ranked_for = None

    def rank(self, places: int) -> None:
        """The order changes only when a row comes or goes."""
        if places != self._ranked_for:
            self._ranked_for = places
            self.standings = rank(self._callers, *self._limits, places)
            self.placed = [row for row, standing in self.standings.items() if standing.places]

    def lowest_first(self) -> Iterator[Row]:
        """Of the running rows."""
        return (row for row in reversed(self.standings) if row in self.running)


class StarvationWatch:
    """Follows the first bulk row. Recomputing what it lost to a preemption is not progress."""

    def __init__(self) -> None:
        self._row: Row | None = None
        self._furthest = 0
        self._stalled_steps = 0

    def starved(self, bulk: Tier) -> Row | None:
        """Call it once a step."""
        row = bulk.first
        reached = max(sequence.computed for sequence in row.sequences) if row else 0
        if row is self._row and reached <= self._furthest:
            self._stalled_steps += 1
        else:
            self._row, self._furthest, self._stalled_steps = row, reached, 0
        return row if self._stalled_steps >= BULK_PATIENCE else None
