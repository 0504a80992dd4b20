"""The feed-forward layer."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.layers.linear import Linear
from tokenloom_model.weights.base import Scope


@dataclass(frozen=True)
class Mlp:
    up: Linear
    activation: Activation
    down: Linear

    @classmethod
    def gated(
        cls, at: Scope, width: int, inner: int, activation: Activation, *, bias: bool = False
    ) -> "Mlp":
        """From `gate_proj`, `up_proj` and `down_proj`."""
        parts = {"gate": inner, "up": inner}
        up = Linear.fused(at, width, parts, biased=list(parts) if bias else (), gated=True)
        return cls(up, activation, Linear(at / "down_proj", inner, width, bias=bias))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.up(x, self.activation), residual=residual)
