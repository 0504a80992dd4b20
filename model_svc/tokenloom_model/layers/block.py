"""A transformer block: attention and then an MLP, each on a norm of the residual stream."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.experts import Experts, Mixture
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import Norm, RmsNorm
from tokenloom_model.layers.recurrent import GatedDeltaNet
from tokenloom_model.weights.base import Scope

Mixer = SelfAttention | GatedDeltaNet
FeedForward = Mlp | Mixture


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward

    @classmethod
    def with_rms_norms(
        cls,
        at: Scope,
        width: int,
        eps: float,
        attention: Mixer,
        mlp: FeedForward,
        offset: float = 0,
    ) -> "Block":
        """From `input_layernorm` and `post_attention_layernorm`, as Llama names them."""
        attention_norm = RmsNorm(at / "input_layernorm", width, eps, offset)
        mlp_norm = RmsNorm(at / "post_attention_layernorm", width, eps, offset)
        return cls(attention_norm, attention, mlp_norm, mlp)

    @property
    def experts(self) -> Experts | None:
        return self.mlp.experts if isinstance(self.mlp, Mixture) else None

    def attend(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        """The part that needs every token of the batch."""
        return self.attention(self.attention_norm(x), batch, cache)

    def finish(self, x: Tensor, heads: Tensor) -> Tensor:
        """The part that takes each token alone."""
        x = self.attention.out(heads, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


@dataclass(frozen=True)
class SandwichBlock(Block):
    """With a norm after each branch too."""

    mlp: Mlp
    after_attention: RmsNorm
    after_mlp: RmsNorm

    @classmethod
    def with_four_norms(
        cls, at: Scope, width: int, eps: float, attention: Mixer, mlp: Mlp, offset: float = 0
    ) -> Self:
        """As Gemma names them."""
        before, after, before_mlp, after_mlp = (
            RmsNorm(at / f"{place}_layernorm", width, eps, offset)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        return cls(before, attention, before_mlp, mlp, after, after_mlp)

    def finish(self, x: Tensor, heads: Tensor) -> Tensor:
        x = self.after_attention.add_to(x, self.attention.out(heads))
        return self.after_mlp.add_to(x, self.feed_forward(x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm(x))
