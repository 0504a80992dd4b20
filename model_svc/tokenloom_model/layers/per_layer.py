"""Per-layer embeddings: a small vector for each token and block, added to the residual stream."""

import torch
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.layers.linear import Linear, Table
from tokenloom_model.layers.norm import HeadNorm, RmsNorm
from tokenloom_model.weights.base import Scope


class PerLayerEmbedding:
    def __init__(
        self,
        at: Scope,
        tokens: int,
        layers: int,
        width: int,
        size: int,
        eps: float,
        activation: Activation,
    ):
        self._ops, self._width, self._size, self._activation = at.ops, width, size, activation
        self.table = Table(at / "embed_tokens_per_layer", tokens, layers * size)
        self._projection = Linear(at / "per_layer_model_projection", width, layers * size)
        self._norm = HeadNorm.repeated(at / "per_layer_projection_norm", layers, size, eps)
        self._layers = [
            (
                torch.tensor([n], dtype=torch.int32, device=at.ops.device),
                Linear(at / "layers" / n / "per_layer_input_gate", width, size),
                Linear(at / "layers" / n / "per_layer_projection", size, width),
                RmsNorm(at / "layers" / n / "post_per_layer_input_norm", width, eps),
            )
            for n in range(layers)
        ]

    def __call__(self, x: Tensor, token_ids: Tensor) -> Tensor:
        """[tokens, layers * size], from the table and from the tokens' main embeddings."""
        self._ops.scale(inputs := self._projection(x), self._width**-0.5)
        self._norm(inputs)
        self._ops.scale(own := self.table(token_ids), self._size**0.5)
        self._ops.add(inputs, own)
        self._ops.scale(inputs, 0.5**0.5)
        return inputs

    def add_to(self, x: Tensor, inputs: Tensor, layer: int) -> Tensor:
        part, gate, projection, norm = self._layers[layer]
        y = gate(x, self._activation)
        self._ops.multiply(y, self._ops.take_parts(inputs, part, self._size))
        return norm.add_to(x, projection(y))
