"""Predicts how long a step takes on a CPU, and learns from the steps that it is told of."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tokenloom_model.scheduling.plan import Chunk

_LEAST_GAIN = 0.03  # The share of its error that a well-known figure still learns.
_LARGEST_ERROR = 0.3  # As a logarithm. A step that was held up counts as only a little slow.
_UNREAD_SHARE = 0.8  # The first guess at what a token costs without the output head.


class Load(NamedTuple):
    """The work in a step."""

    read: float = 0  # Tokens whose logits are read.
    unread: float = 0
    keys: float = 0  # Cached positions, which each sequence fetches once.
    pairs: float = 0  # Those that a sequence's further tokens attend to.

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "Load":
        tokens = read = keys = pairs = 0
        for chunk in chunks:
            length = chunk.end - chunk.start
            tokens += length
            keys += chunk.end
            pairs += (length - 1) * chunk.end
            if chunk.scored:
                read += min(len(chunk.scored), length)
            elif chunk.query:
                read += 1 + chunk.drafted
        return cls(read, tokens - read, keys, pairs)

    def plus(self, context: float, read: int = 0, unread: int = 0) -> "Load":
        """With more tokens, which each attend to `context` positions."""
        pairs = self.pairs + (read + unread) * context
        return Load(self.read + read, self.unread + unread, self.keys, pairs)


class Sparsity(NamedTuple):
    """How much of a model's weights a step fetches."""

    read: float = 1.0  # The share of them for one token.
    in_experts: float = 0.0  # The share of those that are its experts'.
    chance: float = 1.0  # That a token goes to any one expert.

    def further_experts(self, tokens: float) -> float:
        """How many times the first token's experts the others add, each being fetched once."""
        return (1 - math.pow(1 - self.chance, max(tokens, 1))) / self.chance - 1


DENSE = Sparsity()


def log_error(seconds: float, expected: float) -> float:
    return max(-_LARGEST_ERROR, min(math.log(max(seconds / expected, 1e-9)), _LARGEST_ERROR))


class StepCost:
    """Fetching the weights overlaps the arithmetic on them, so a few tokens cost little more than
    one and many cost in proportion. A hypotenuse has that shape. Attention comes on top.

    With experts, each further token has more to fetch, until nearly all are in use.
    """

    def __init__(
        self, weights: float, token: float, key_share: float = 0.0, sparsity: Sparsity = DENSE
    ):
        """Takes the seconds to fetch a token's weights and to compute it, and the bytes of one
        cached position as a share of those weights'.
        """
        self._sparsity = sparsity
        unread = token * _UNREAD_SHARE
        # Seconds for the weights, for a unit of each field of a load, and for a token's experts.
        self._prices = [weights, token, unread, weights * key_share, 2 * token * key_share]
        self._prices.append(weights * sparsity.in_experts)
        self._evidence = [0.0] * len(self._prices)

    def scaled(self, fetching: float, arithmetic: float) -> "StepCost":
        """That of a model with other weights, and the same attention."""
        cost = StepCost(0, 0, 0, self._sparsity)
        factors = fetching, arithmetic, arithmetic, 1, 1, fetching
        cost._prices = [price * factor for price, factor in zip(self._prices, factors, strict=True)]
        return cost

    def seconds(self, load: Load) -> float:
        weights, read, unread, key, pair, experts = self._prices
        if experts:
            weights += experts * self._sparsity.further_experts(load.read + load.unread)
        arithmetic = read * load.read + unread * load.unread
        return math.hypot(weights, arithmetic) + key * load.keys + pair * load.pairs

    def learn(self, load: Load, seconds: float) -> None:
        """Each price takes the blame for its share of the prediction, and less as it matures."""
        expected = self.seconds(load)
        error = log_error(seconds, expected)
        amounts = 1, *load, self._sparsity.further_experts(load.read + load.unread)
        weights, read, unread, keys, pairs, experts = (
            price * amount for price, amount in zip(self._prices, amounts, strict=True)
        )
        both = math.hypot(weights + experts, read + unread)
        waited, exposed = (weights + experts) / both, (read + unread) / both
        parts = (weights * waited, read * exposed, unread * exposed, keys, pairs, experts * waited)
        for index, part in enumerate(parts):
            share = part / expected
            self._evidence[index] += share
            gain = max(_LEAST_GAIN, 2 / (2 + self._evidence[index]))
            self._prices[index] *= math.exp(gain * share * error)
