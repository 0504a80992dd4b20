"""Puts rows in the order in which they get a worker's places and blocks.

The order is max-min fair at two levels: between callers, and between each caller's requests. A row
ranks by how much of the worker the rows before it take, counting only those of its own caller or
request. Ties go to the older, so one caller's small requests are first come, first served.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter

from tokenloom_model.cache.pool import BLOCK_SIZE, blocks_for
from tokenloom_model.scheduling.rows import Row

Requests = Mapping[Hashable, Mapping[Row, int]]  # Each one's rows, with their order of arrival.

# Blocks change hands only between holdings this unequal, so that two heavy callers never take them
# back and forth. Smaller differences even out as rows finish.
_EVICTION_RATIO = 4


@dataclass(slots=True)
class Standing:
    rank: int
    arrival: int
    caller: bytes
    # Its prompts are prefilled in order: a request of several rows, or a caller's others.
    flow: Hashable
    size: int  # How much of the worker it takes.
    in_caller: int  # How much the rows of its caller that rank higher take.
    in_request: int
    places: int  # How many of its sequences are sure of a place in each step.

    def may_evict(self, other: "Standing") -> bool:
        """Whether it may take the other row's blocks in order to start."""
        if other.rank < self.rank:
            return False
        if other.caller == self.caller:
            return other.in_request >= _EVICTION_RATIO * (self.in_request + self.size)
        if self.in_caller == 0:
            return other.in_caller > 0 or other.arrival > self.arrival
        return other.in_caller >= _EVICTION_RATIO * (self.in_caller + self.size)

    def may_pass(self, other: "Standing") -> bool:
        """Whether it may start while the other row waits for blocks."""
        lighter = self.in_caller + self.size < other.in_caller + other.size
        small = self.flow != other.flow and _EVICTION_RATIO * self.size <= other.size
        return self.rank < other.rank or lighter or small


def few_places(max_sequences: int) -> int:
    """A request of at most this many sequences is small, and gets its places all together."""
    return max(1, max_sequences // 16, min(4, max_sequences // 2))


def rank(
    callers: Mapping[bytes, Requests], max_sequences: int, blocks: int, places: int
) -> dict[Row, Standing]:
    """Returns the rows best first, with `places` handed out among them."""
    pieces = []
    for caller, requests in callers.items():
        own: list[tuple[int, int, int, Row, int, Hashable]] = []
        for request, rows in requests.items():
            if len(rows) == 1:
                ((row, arrival),) = rows.items()
                if row.width == 1:  # What the rest comes to for most requests, much sooner.
                    size = _blocks_added(row) * max_sequences
                    own.append(
                        (0, 1, size if size > blocks else blocks, row, arrival, (caller, None))
                    )
                    continue
            flow: Hashable = caller, request if len(rows) > 1 else None
            cut = list(_pieces(rows, max_sequences, blocks))
            small = sum(piece[2] for piece in cut) <= few_places(max_sequences) * blocks
            own += [(0 if small else piece[0], *piece[1:], flow) for piece in cut]
        own.sort(key=itemgetter(0))
        held = 0
        for piece in own:
            pieces.append((held, *piece))
            held += piece[2]
    pieces.sort(key=itemgetter(0))

    standings: dict[Row, Standing] = {}
    for held, start, count, size, row, arrival, flow in pieces:
        places -= (given := count if count < places else places)
        if row in standings:
            standings[row].places += given
        else:
            whole = size * row.width // count
            standings[row] = Standing(
                len(standings), arrival, row.caller, flow, whole, held, start, given
            )
    return standings


def _pieces(
    rows: Mapping[Row, int], max_sequences: int, blocks: int
) -> Iterable[tuple[int, int, int, Row, int]]:
    """Cuts wide rows up, so that a search of many beams shares its places as samples would.

    A piece's size is its share of the places or of the blocks, whichever is larger, in units of
    which the worker has `max_sequences * blocks`.
    """
    start, most = 0, few_places(max_sequences)
    prompts: set[bytes] = set()
    for row, arrival in rows.items():
        each = max(blocks, _blocks_added(row, prompts) * max_sequences // row.width)
        for first in range(0, row.width, most):
            count = min(most, row.width - first)
            yield start, count, count * each, row, arrival
            start += count * each


def _blocks_added(row: Row, prompts: set[bytes] | None = None) -> int:
    """For its known tokens. Samples share their prompt, so only those not in `prompts` count."""
    length, first = len(row.prompt.tokens), row.sequences[0]
    blocks = blocks_for(length + row.width * max(0, len(first.tokens) - length))
    if first.layout.state_blocks:
        blocks += row.width * first.layout.state_blocks // len(first.layout.groups)
    if row.clip:
        return blocks + row.cross_blocks
    if prompts is None or not (shared := length // BLOCK_SIZE):
        return blocks
    seen = (key := first.key(shared - 1)) in prompts
    prompts.add(key)
    return blocks - shared * seen
