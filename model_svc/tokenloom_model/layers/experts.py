"""A mixture of experts: many small MLPs, of which a router picks a few for each token."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.ops import ExpertsSpec
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.weights.base import Scope


class Experts:
    def __init__(
        self, at: Scope, width: int, inner: int, count: int, spec: ExpertsSpec, bias: bool = False
    ):
        """Expert n is the gated MLP `at / n`, however the files stack them."""
        at = at.unadapted
        each = [Mlp.gated(at / n, width, inner, spec.activation, bias=bias) for n in range(count)]
        self.values, self.chance = 3 * width * inner * count, spec.used / count
        self._ops = at.ops
        self._packed = at.ops.prepare_experts(spec, [(e.up.packed, e.down.packed) for e in each])

    def __call__(self, x: Tensor, scores: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._ops.experts(x, scores, self._packed, residual)


class SharedExpert:
    """One that every token goes through, with a weight of its own."""

    def __init__(self, at: Scope, width: int, inner: int, activation: Activation):
        self._ops = at.ops
        self._mlp = Mlp.gated(at / "shared_expert", width, inner, activation)
        self._gate = Linear(at / "shared_expert_gate", width, 1, precise=True)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        self._ops.multiply(y := self._mlp(x), self._gate(x), Activation.SIGMOID)
        self._ops.add(y, residual)
        return y


@dataclass(frozen=True)
class Mixture:
    router: Linear
    experts: Experts
    shared: SharedExpert | None = None

    @classmethod
    def of(
        cls,
        at: Scope,
        width: int,
        inner: int,
        count: int,
        spec: ExpertsSpec,
        shared: SharedExpert | None = None,
    ) -> "Mixture":
        """From `gate` and `experts`."""
        router = Linear(at / "gate", width, count, precise=True)
        return cls(router, Experts(at / "experts", width, inner, count, spec), shared)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.experts(
            x, self.router(x), self.shared(x, residual) if self.shared else residual
        )
