"""The parts that Whisper's encoder and decoder have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.ops import Activation, AttentionSpec, Ops
from tokenloom_model.config import Config
from tokenloom_model.weights.base import Take, Weights

Norm = tuple[Tensor, Tensor, float]  # Weight, bias, epsilon.


@dataclass(frozen=True)
class FeedForward:
    ops: Ops[Any, Any]
    norm: Norm
    up: Any
    activation: Activation
    down: Any

    def __call__(self, x: Tensor) -> Tensor:
        inner = self.ops.linear(self.ops.layer_norm(x, *self.norm), self.up, self.activation)
        return self.ops.linear(inner, self.down, residual=x)


@dataclass(frozen=True)
class SplitAttention:
    """The projections of attention whose keys are all cached before any query is asked."""

    norm: Norm
    query: Any
    kv: Any
    out: Any


class LayerReader:
    """Reads the tensors of one half of the model: `encoder` or `decoder`."""

    def __init__(self, half: str, config: Config, weights: Weights, ops: Ops[Any, Any]):
        self._half, self._weights, self._ops = half, weights, ops
        self.width = config.size("d_model", 384)
        self.layers = [f"layers.{index}" for index in range(config.size(f"{half}_layers", 4))]
        heads = config.size(f"{half}_attention_heads", 6)
        if self.width % heads:
            raise config.refusal(
                f"{half}_attention_heads", f"which does not divide d_model, {self.width}"
            )
        head_dim = self.width // heads
        self.attention_spec = AttentionSpec(heads, heads, head_dim, head_dim**-0.5)
        self._inner = config.size(f"{half}_ffn_dim", 1536)
        self._activation = config.activation("activation_function", "gelu")

    def positions(self, count: int) -> Tensor:
        return self._weights.tensor(f"{self._half}.embed_positions.weight", count, self.width)

    def norm(self, name: str) -> Norm:
        at = f"{self._half}.{name}"
        weight, bias = (self._weights.tensor(f"{at}.{p}", self.width) for p in ("weight", "bias"))
        return weight, bias, 1e-5

    def projections(self, at: str, *parts: str) -> Any:
        """Joins the named projections of an attention layer into one."""
        at, width = f"{self._half}.{at}", self.width

        def join(take: Take) -> tuple[Tensor, Tensor]:
            pairs = [_pair(take, f"{at}.{part}_proj", width, width) for part in parts]
            weights, biases = zip(*pairs, strict=True)
            return torch.cat(weights), torch.cat(biases)

        return self._weights.linear(f"{at}.{'_'.join(parts)}_proj", width, len(parts) * width, join)

    def split_attention(self, at: str) -> SplitAttention:
        return SplitAttention(
            self.norm(f"{at}_layer_norm"),
            self.projections(at, "q"),
            self.projections(at, "k", "v"),
            self.projections(at, "out"),
        )

    def feed_forward(self, at: str) -> FeedForward:
        up = self._linear(f"{at}.fc1", self.width, self._inner)
        down = self._linear(f"{at}.fc2", self._inner, self.width)
        norm = self.norm(f"{at}.final_layer_norm")
        return FeedForward(self._ops, norm, up, self._activation, down)

    def convolution(self, name: str, channels: int) -> Any:
        """As a linear layer over three frames laid end to end."""
        name = f"{self._half}.{name}"

        def join(take: Take) -> tuple[Tensor, Tensor]:
            weight, bias = _pair(take, name, self.width, channels, 3)
            return weight.transpose(1, 2).flatten(1), bias

        return self._weights.linear(name, 3 * channels, self.width, join)

    def _linear(self, name: str, inputs: int, outputs: int) -> Any:
        name = f"{self._half}.{name}"
        return self._weights.linear(
            name, inputs, outputs, lambda take: _pair(take, name, outputs, inputs)
        )


def _pair(take: Take, name: str, outputs: int, *inputs: int) -> tuple[Tensor, Tensor]:
    weight = take(f"{name}.weight", outputs, *inputs)
    if name.endswith("k_proj"):  # A bias would shift all of a query's scores alike.
        return weight, torch.zeros(outputs)
    return weight, take(f"{name}.bias", outputs)
