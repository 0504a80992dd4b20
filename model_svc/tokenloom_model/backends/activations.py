"""The activations, and what each is in torch."""

from collections.abc import Callable
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional


class Activation(IntEnum):
    IDENTITY = 0
    GELU_TANH = 1
    GELU = 2
    SILU = 3
    RELU = 4
    SIGMOID = 5
    # gpt-oss's, for a gated layer. A gate x is at most the limit, and gives x * sigmoid(slope * x).
    # The value is held within the limit, and then 1 is added.
    CLAMPED_SILU = 6


CLAMP_SLOPE, CLAMP_LIMIT = 1.702, 7.0


def _clamped_silu(x: Tensor) -> Tensor:
    x = x.clamp(max=CLAMP_LIMIT)
    return x * torch.sigmoid(CLAMP_SLOPE * x)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.GELU: functional.gelu,
    Activation.SILU: functional.silu,
    Activation.RELU: functional.relu,
    Activation.SIGMOID: torch.sigmoid,
    Activation.CLAMPED_SILU: _clamped_silu,
}


def gated(gate: Tensor, value: Tensor, activation: Activation) -> Tensor:
    if activation == Activation.CLAMPED_SILU:
        value = value.clamp(-CLAMP_LIMIT, CLAMP_LIMIT) + 1
    return ACTIVATIONS[activation](gate) * value
