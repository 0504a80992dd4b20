"""Layers that keep a state of fixed size in place of keys and values."""

from typing import Any

from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.ops import FlatBatch, KvCache, Ops
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec
from tokenloom_model.config import Config
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.norm import HeadNorm
from tokenloom_model.weights.base import Scope


class GatedDeltaNet:
    """It stands where attention would, and is called in the same way."""

    def __init__(self, at: Scope, config: Config, width: int, eps: float, activation: Activation):
        key_heads, heads = (config.size(f"linear_num_{of}_heads") for of in ("key", "value"))
        key_dim, value_dim = (config.size(f"linear_{of}_head_dim") for of in ("key", "value"))
        if heads % key_heads:
            raise config.refusal("linear_num_key_heads", f"which does not divide the {heads} heads")
        channels = 2 * key_heads * key_dim + heads * value_dim
        taps = at.tensor("conv1d.weight", channels, 1, config.size("linear_conv_kernel_dim"))
        self.spec = DeltaSpec(
            *(key_heads, heads, key_dim, value_dim, activation, at.weights.tiles_value_heads),
            convolution=taps.view(channels, -1).T.contiguous(),
            rates=at.weights.decay_rates((at / "A_log").name, heads),
            time_bias=at.tensor("dt_bias", heads),
        )
        self._ops = at.ops
        self._qkv = Linear(at / "in_proj_qkv", width, channels)
        self._gates = Linear.fused(at, width, {"b": heads, "a": heads}, "in_proj_{}", precise=True)
        self._output_gate = Linear(at / "in_proj_z", width, heads * value_dim)
        self._norm = HeadNorm.repeated(at / "norm", heads, value_dim, eps)
        self.out = Linear(at / "out_proj", heads * value_dim, width)

    def __call__(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        assert batch.segments is not None
        heads = self._ops.delta_net(
            self._qkv(x), self._gates(x), cache.layers[self], batch.segments
        )
        self._norm(heads)
        self._ops.multiply(heads, self._output_gate(x), Activation.SILU)
        return heads

    def redo(self, segments: Tensor, cache: KvCache) -> None:
        self._ops.delta_net(None, None, cache.layers[self], segments)


class Delay:
    """Gives each token the vector that the token before it had."""

    def __init__(self, ops: Ops[Any, Any], width: int):
        self._ops, self.spec = ops, DelaySpec(width)

    def __call__(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        assert batch.segments is not None
        return self._ops.delay(x, cache.layers[self], batch.segments)

    def redo(self, segments: Tensor, cache: KvCache) -> None:
        self._ops.delay(None, cache.layers[self], segments)


Recurrent = GatedDeltaNet | Delay
