"""Which rows hold blocks: admits those that fit, and preempts those that must make way."""

from collections import Counter
from collections.abc import Container, Hashable

from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.cache.table import blocks_to_start
from tokenloom_model.scheduling.encoder_queue import EncoderQueue
from tokenloom_model.scheduling.rows import Row
from tokenloom_model.scheduling.tiers import Tier


class Residency:
    """A row takes blocks only from those that rank below it, so the first always gets on.

    A row that is `planned` in this step keeps its blocks: others may already share them.
    """

    def __init__(self, pool: BlockPool, interactive: Tier, bulk: Tier, encoder: EncoderQueue):
        self.preemptions = 0
        self._pool = pool
        self._interactive = interactive
        self._bulk = bulk
        self._encoder = encoder
        self._promised: dict[Row, None] = {}  # Admitted, and still to take its prompt's blocks.

    @property
    def promised(self) -> int:
        """Blocks that admitted rows have yet to take."""
        return sum(row.blocks_to_come for row in self._promised)

    def tier(self, row: Row) -> Tier:
        return self._bulk if row in self._bulk else self._interactive

    def flows_under_way(self, tier: Tier) -> set[Hashable]:
        """Those with a row that was admitted and is still in prefill."""
        return {tier.standings[row].flow for row in self._promised if row in tier.running}

    def admit(self, row: Row, planned: Container[Row]) -> bool:
        """Asks for room for all its known tokens, so that it is not preempted at once."""
        tier = self.tier(row)
        if tier is self._bulk and self._interactive.waiting:
            return False
        if (shortfall := self._shortfall(row)) > 0:
            victims = [each for each in self._evictable(row) if each not in planned]
            if self._freed_by(victims) < shortfall:
                return False
            for victim in victims:
                self._preempt(victim)
                if self._shortfall(row) <= 0:
                    break
            else:
                return False
        tier.running[row] = tier.waiting.pop(row)
        self._promised[row] = None
        for table in row.tables:
            table.admit(self._pool, row.cache_owner)
        self._encoder.add(row, tier.standings[row].flow)
        return True

    def settle(self, row: Row) -> None:
        """Call it after giving a row blocks."""
        if row in self._promised and not row.blocks_to_come:
            del self._promised[row]

    def make_room(self, needed: int, row: Row, planned: Container[Row]) -> bool:
        """Preempts the lowest rows until the blocks are there. The row itself may be the last."""
        if self._pool.available >= needed:
            return True
        below = [*self._bulk.lowest_first(), *self._interactive.lowest_first()]
        below = below[: below.index(row)]
        for victim in below:
            if victim not in planned:
                self._preempt(victim)
                if self._pool.available >= needed:
                    return True
        if row not in planned and not any(each in planned for each in below):
            self._preempt(row)
        return False

    def release(self, row: Row) -> None:
        self._promised.pop(row, None)
        for table in row.tables:
            table.release(self._pool)
        self._encoder.discard(row)

    def _shortfall(self, row: Row) -> int:
        """What was promised to bulk rows does not hold an interactive one back."""
        bulk = row in self._bulk
        owed = (each for each in self._promised if bulk or each in self._interactive)
        free = self._pool.available - sum(each.blocks_to_come for each in owed)
        return blocks_to_start(self._pool, row.tables) - free

    def _freed_by(self, rows: list[Row]) -> int:
        """What they were promised, and the blocks that no other row shares."""
        held = Counter(block for row in rows for table in row.tables for block in table.held)
        theirs = sum(self._pool.references(block) == count for block, count in held.items())
        return theirs + sum(row.blocks_to_come for row in rows if row in self._promised)

    def _evictable(self, row: Row) -> list[Row]:
        tier = self.tier(row)
        mine = tier.standings[row]
        peers = [each for each in tier.lowest_first() if mine.may_evict(tier.standings[each])]
        return peers if tier is self._bulk else [*self._bulk.lowest_first(), *peers]

    def _preempt(self, row: Row) -> None:
        tier = self.tier(row)
        self.release(row)
        tier.waiting[row] = tier.running.pop(row)
        self.preemptions += 1
