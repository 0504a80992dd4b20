"""Chooses the drafts that give a step the most expected tokens a second."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_model.cache.state import MOST_LOGGED

MOST_LOOKED_UP = MOST_LOGGED - 1
MOST_ROUNDS = 8  # Of the drafter, in one step.
MOST_DEVICE_ROWS = 32  # With more, a GPU gains more by overlapping steps than it could by drafts.


class Offer(NamedTuple):
    """What could be drafted for one row."""

    lookup: Sequence[float] = ()  # Each token's chance of being accepted, so never rising.
    chance: float = 0.0  # That of each of the drafter's tokens, given those before it.
    reach: int = 0  # The most tokens that the drafter can give.
    setup: float = 0.0  # This step's share of the seconds to bring the drafter up to date.


@dataclass(frozen=True)
class Terms:
    """A further token costs more and more, except that with experts it first costs less."""

    certain: int  # The tokens that the step yields with no drafts.
    budget: int  # The most draft tokens that it may hold.
    step_seconds: Callable[[int], float]  # With this many draft tokens.
    round_seconds: Callable[[int], float]  # For one token each of this many rows.

    @property
    def least_gain(self) -> float:
        """A token with no better a chance than this cannot pay for being checked."""
        plain = self.step_seconds(0)
        each = min((self.step_seconds(n) - plain) / n for n in (1, MOST_LOOKED_UP))
        return self.certain * each / plain


class Orders(NamedTuple):
    """How many tokens each source is to draft, by the offer's index. A row has one source."""

    lookup: dict[int, int]
    drafter: dict[int, int]
    rate: float  # Expected tokens a second.


def choose(offers: Sequence[Offer], terms: Terms) -> Orders:
    """Tries each number of rounds for the drafter, from none."""
    ranked = sorted((-gain, row) for row, offer in enumerate(offers) for gain in offer.lookup)
    best = _add_lookup(offers, ranked, {}, terms)
    likeliest = max((offer.chance for offer in offers if offer.reach), default=0.0)
    for rounds in range(1, MOST_ROUNDS + 1) if likeliest else ():
        # A token's price is what the best choice so far would yield in the time that it takes.
        size = sum(best.drafter.values()) + sum(best.lookup.values())
        check = best.rate * (terms.step_seconds(size + 1) - terms.step_seconds(size))
        draft = best.rate * _mean_slope(terms.round_seconds, len(offers))
        if likeliest**rounds <= check + draft:
            break
        lengths, left = {}, terms.budget
        for row, offer in enumerate(offers):
            gains = (offer.chance**n for n in range(1, min(rounds, offer.reach, left) + 1))
            profits = [gain - check - draft for gain in gains if gain > check + draft]
            free = sum(gain - check for gain in offer.lookup if gain > check)
            if sum(profits) - best.rate * offer.setup > free:
                lengths[row] = len(profits)
                left -= len(profits)
        if lengths and (orders := _add_lookup(offers, ranked, lengths, terms)).rate > best.rate:
            best = orders
    return best


def _mean_slope(seconds: Callable[[int], float], rows: int) -> float:
    return (seconds(rows) - seconds(0)) / rows


def _add_lookup(
    offers: Sequence[Offer], ranked: list[tuple[float, int]], drafter: dict[int, int], terms: Terms
) -> Orders:
    """Adds the other rows' lookup tokens, the likeliest first, for as long as the rate can rise."""
    tokens, drafting, size = float(terms.certain), 0.0, sum(drafter.values())
    for row, length in drafter.items():
        tokens += sum(offers[row].chance ** n for n in range(1, length + 1))
        drafting += offers[row].setup
    for done in range(max(drafter.values(), default=0)):
        drafting += terms.round_seconds(sum(length > done for length in drafter.values()))
    seconds, added = drafting + terms.step_seconds(size), list[int]()
    rate, best_count, slope = tokens / seconds, 0, math.inf
    for loss, row in ranked:
        if row in drafter:
            continue
        if size >= terms.budget:
            break
        tokens, size = tokens - loss, size + 1
        before, seconds = seconds, drafting + terms.step_seconds(size)
        added.append(row)
        if tokens / seconds > rate:
            rate, best_count = tokens / seconds, len(added)
        elif seconds - before >= slope:
            break
        slope = seconds - before
    return Orders(Counter(added[:best_count]), drafter, rate)
