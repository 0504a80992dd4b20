"""Normalisation. With an `offset`, a checkpoint has each weight less that much, as Gemma does."""

import torch
from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec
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

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """`residual` plus the norm of `x`, in float32 on any back end. Overwrites both."""
        self._ops.head_norm(x, self.weight.view(1, -1), self._eps)
        self._ops.add(residual, x)
        return residual


class QkNorm:
    """An RMS norm of each query head and each key head, in place."""

    def __init__(self, at: Scope, spec: AttentionSpec, eps: float, offset: float = 0.0):
        self._ops, self._eps = at.ops, eps
        query, key = (
            RmsNorm(at / name, spec.head_dim, eps, offset) for name in ("q_norm", "k_norm")
        )
        self._weights = torch.stack([query.weight] * spec.heads + [key.weight] * spec.kv_heads)

    def __call__(self, qkv: Tensor) -> None:
        self._ops.head_norm(qkv, self._weights, self._eps)


Norm = LayerNorm | RmsNorm
