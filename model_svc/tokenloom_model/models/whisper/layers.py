"""The parts that Whisper's encoder and decoder have in common."""

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import CrossAttention
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import LayerNorm
from tokenloom_model.weights.base import Scope


class Half:
    """Makes the layers of one half of the model, which is at `encoder` or `decoder`."""

    def __init__(self, config: Config, at: Scope):
        self.width = config.size("d_model", 384)
        self.layers = [at / "layers" / n for n in range(config.size(f"{at.name}_layers", 4))]
        heads = config.size(name := f"{at.name}_attention_heads", 6)
        if self.width % heads:
            raise config.refusal(name, f"which does not divide d_model, {self.width}")
        head_dim = self.width // heads
        self.spec = AttentionSpec(heads, heads, head_dim, head_dim**-0.5)
        self._at = at
        self._inner = config.size(f"{at.name}_ffn_dim", 1536)
        self._activation = config.activation("activation_function", "gelu")

    def positions(self, count: int) -> Tensor:
        return self._at.tensor("embed_positions.weight", count, self.width)

    def norm(self, at: Scope) -> LayerNorm:
        return LayerNorm(at, self.width, 1e-5)

    def projections(self, at: Scope, *names: str) -> Linear:
        """Keys have no bias, which would shift all of a query's scores alike."""
        parts = dict.fromkeys(names, self.width)
        return Linear.fused(at, self.width, parts, biased=("q", "v", "out"))

    def unmasked_attention(self, at: Scope) -> CrossAttention:
        query, kv, out = (self.projections(at, *names) for names in (["q"], ["k", "v"], ["out"]))
        return CrossAttention(at.ops, self.spec, query, kv, out)

    def mlp(self, at: Scope) -> Mlp:
        up = Linear(at / "fc1", self.width, self._inner, bias=True)
        return Mlp(up, self._activation, Linear(at / "fc2", self._inner, self.width, bias=True))
