"""How many places `ranking` would give to rows that have not reached the worker yet."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache

from tokenloom_model.scheduling.ranking import few_places
from tokenloom_model.scheduling.rows import Row


@dataclass(frozen=True)
class CallerOpenings:
    places: int  # For any of its requests.
    new_request: int = 0  # For one that is not listed, at the cost of its larger ones.
    requests: dict[Hashable, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Openings:
    new_caller: int
    callers: dict[bytes, CallerOpenings]


def openings(rows: Iterable[Row], starting: Container[Row], places: int) -> Openings:
    """Takes one tier's rows and places. Whoever has a row that is `starting` gets no more."""
    by_caller = defaultdict(list)
    for row in rows:
        by_caller[row.caller].append(row)
    held = {caller: sum(row.width for row in own) for caller, own in by_caller.items()}
    shares = _Shares(places, held.values())
    return Openings(
        shares.for_newcomer,
        {
            caller: _of_caller(own, starting, shares.for_holder_of(held[caller]), places)
            for caller, own in by_caller.items()
        },
    )


def _of_caller(
    rows: list[Row], starting: Container[Row], share: int, places: int
) -> CallerOpenings:
    counts = Counter(row.request for row in rows)
    held: Counter[Hashable] = Counter()
    for row in rows:
        held[row.request] += row.width
    busy = {row.request for row in rows if row in starting}
    spare = max(0, share - held.total())
    # Requests of a few rows that use up the places are plain overload, which is served in order.
    few = few_places(places)
    if max(held.values()) <= (1 if spare else few):
        return CallerOpenings(0 if busy else spare)
    shares = _Shares(share, held.values())
    kept = sum(width if width <= few else 1 for width in held.values())
    new_request = max(0, min(shares.for_newcomer, share - kept))
    return CallerOpenings(
        0 if busy else spare,
        0 if any(counts[request] == 1 for request in busy) else new_request,
        {
            request: 0 if request in busy else max(0, shares.for_holder_of(width) - width)
            for request, width in held.items()
            if counts[request] > 1
        },
    )


class _Shares:
    """The max-min fair share of one that wants all it can get, beside those that hold places."""

    def __init__(self, places: int, holdings: Collection[int]):
        self._places = places
        self._holdings = sorted(holdings)
        self.for_newcomer = self._beside(self._holdings)
        self.for_holder_of = cache(self._for_holder_of)

    def _for_holder_of(self, held: int) -> int:
        (others := self._holdings.copy()).remove(held)
        return self._beside(others)

    def _beside(self, others: list[int]) -> int:
        left, claimants = self._places, len(others) + 1
        for held in others:
            if held * claimants > left:
                break
            left, claimants = left - held, claimants - 1
        return left // claimants
