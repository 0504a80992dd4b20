"""What a back end is told of recurrent layers.

A state is cut into units of one size, several to a block. A unit holds its part of the state, or of
a log: the inputs of up to `MOST_LOGGED` tokens. Within a unit, each back end has its own order.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.cache.state import MOST_LOGGED

_STRIP = 32  # kStateStrip


@dataclass(frozen=True)
class DeltaSpec:
    """A gated delta net. A unit is a value head: a matrix S, and the last tokens' inputs.

    Each channel goes through a causal convolution and the activation. A head's key k then gets a
    length of 1, and its query q one of key_dim ** -0.5. With its value v and its gates b and a:

        S = exp(rate * softplus(a + time_bias)) * S
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        output = q @ S
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    activation: Activation
    tiled: bool  # Value head h has key head h % key_heads, where otherwise neighbours share one.
    convolution: Tensor  # [taps, channels]: the oldest token first; queries, keys and then values
    rates: Tensor  # [value_heads], negative
    time_bias: Tensor  # [value_heads]

    @property
    def taps(self) -> int:
        return len(self.convolution)

    @property
    def units(self) -> int:
        return self.value_heads

    @property
    def unit_floats(self) -> int:
        channels = 2 * self.key_dim + self.value_dim
        matrix = self.key_dim * -(-self.value_dim // _STRIP) * _STRIP
        return max(matrix + (self.taps - 1) * channels, MOST_LOGGED * (channels + 2))


@dataclass(frozen=True)
class DelaySpec:
    """Keeps the last token's vector. A unit is a piece of it."""

    width: int

    @property
    def piece(self) -> int:
        return min(self.width, 256)

    @property
    def units(self) -> int:
        return -(-self.width // self.piece)

    @property
    def unit_floats(self) -> int:
        return MOST_LOGGED * self.piece


StateSpec = DeltaSpec | DelaySpec


class StateSlot(NamedTuple):
    """Where a layer's units lie."""

    cache: Tensor  # float32 [blocks, units of a block, floats of a unit]
    first: int  # Among all the units of a state.
