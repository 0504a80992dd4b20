"""Normalisation. With an `offset`, a checkpoint has each weight less that much, as Gemma does."""

from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, Ops
from tokenloom_model.weights.base import Scope


class LayerNorm:
    def __init__(self, at: Scope, width: int, eps: float):
        self._ops, self._eps = at.ops, eps
        self._weight, self._bias = at.tensor("weight", width), at.tensor("bias", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.layer_norm(x, self._weight, self._bias, self._eps)


class RmsNorm:
    def __init__(self, at: Scope, width: int, eps: float, offset: float = 0.0):
        self._ops, self._eps = at.ops, eps
        self.weight = at.weights.norm((at / "weight").name, width, offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.rms_norm(x, self.weight, self._eps)

    def in_place(self, x: Tensor) -> None:
        """It stays in float32 on any back end."""
        self._ops.head_norm(x, self.weight.view(1, -1), self._eps)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """`residual` plus the norm of `x`. Overwrites both."""
        self.in_place(x)
        self._ops.add(residual, x)
        return residual


class HeadNorm:
    """An RMS norm of each of the leading heads, in place."""

    def __init__(self, ops: Ops[Any, Any], weights: list[Tensor], eps: float):
        self._ops, self._weights, self._eps = ops, torch.stack(weights), eps

    @classmethod
    def repeated(cls, at: Scope, heads: int, dim: int, eps: float) -> "HeadNorm":
        return cls(at.ops, [RmsNorm(at, dim, eps).weight] * heads, eps)

    @classmethod
    def of_qk(
        cls, at: Scope, spec: AttentionSpec, eps: float, offset: float = 0, and_values: bool = False
    ) -> "HeadNorm":
        """From `q_norm` and `k_norm`. The values' has no weight."""
        weights = [RmsNorm(at / "q_norm", spec.head_dim, eps, offset).weight] * spec.heads
        if not spec.borrows:
            weights += [RmsNorm(at / "k_norm", spec.head_dim, eps, offset).weight] * spec.kv_heads
            weights += [torch.ones_like(weights[0])] * spec.kv_heads if and_values else []
        return cls(at.ops, weights, eps)

    def __call__(self, heads: Tensor) -> None:
        self._ops.head_norm(heads, self._weights, self._eps)


Norm = LayerNorm | RmsNorm
