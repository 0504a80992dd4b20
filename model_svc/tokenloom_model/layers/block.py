"""A transformer block: attention and then an MLP, each on a norm of the residual stream."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import Norm, RmsNorm
from tokenloom_model.weights.base import Scope


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Mlp

    @classmethod
    def with_rms_norms(
        cls, at: Scope, width: int, eps: float, attention: SelfAttention, mlp: Mlp
    ) -> "Block":
        """From `input_layernorm` and `post_attention_layernorm`, as Llama names them."""
        attention_norm = RmsNorm(at / "input_layernorm", width, eps)
        mlp_norm = RmsNorm(at / "post_attention_layernorm", width, eps)
        return cls(attention_norm, attention, mlp_norm, mlp)

    def attend(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        """The part that needs every token of the batch."""
        return self.attention(self.attention_norm(x), batch, cache)

    def finish(self, x: Tensor, heads: Tensor) -> Tensor:
        """The part that takes each token alone."""
        x = self.attention.out(heads, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)
