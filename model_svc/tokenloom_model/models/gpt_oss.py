"""gpt-oss: experts with a clamped activation, and attention with sinks, windowed by turns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenloom_model.backends.activations import CLAMP_LIMIT, CLAMP_SLOPE, Activation
from tokenloom_model.backends.ops import ExpertsSpec
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.experts import Experts, Mixture
from tokenloom_model.layers.linear import Linear, Vocabulary
from tokenloom_model.layers.norm import RmsNorm
from tokenloom_model.layers.rotary import Rotary, rope_settings
from tokenloom_model.models.base import CausalModel, sizes
from tokenloom_model.weights.base import Scope

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}
_CLAMP = {"swiglu_alpha": CLAMP_SLOPE, "swiglu_limit": CLAMP_LIMIT}


class GptOss(CausalModel):
    defaults = sizes(width=2880, inner=2880, layers=36, heads=64, context=131_072)
    defaults |= {"num_key_value_heads": 8, "sliding_window": 128}
    # transformers reads none of the first three.
    harmless = ("hidden_act", "experts_per_token", "initial_context_length", *_CLAMP)

    @classmethod
    def runs(cls, stated: Mapping[str, Any]) -> bool:
        return all(stated.get(name, value) == value for name, value in _CLAMP.items())

    @classmethod
    def options(cls, stated: dict[str, Any]) -> dict[str, Any]:
        has_rope = stated.get("rope_parameters") or stated.get("rope_scaling")
        return super().options(stated if has_rope else stated | {"rope_parameters": _YARN})

    def __init__(self, config: Config, at: Scope):
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        eps, bias = config.get("rms_norm_eps", 1e-5), config.get("attention_bias", True)
        spec, (count, used) = config.attention(head_dim=64), config.experts(128, 4)
        sliding = [n % 2 == 0 for n in range(config.size("num_hidden_layers"))]
        windows = config.windows(config.optional("sliding_window", int), sliding)
        rotary = Rotary(at.ops, config, rope_settings(config, at, theta=150_000.0), spec.head_dim)
        routing = ExpertsSpec(used, Activation.CLAMPED_SILU)

        def block(at: Scope, window: int | None) -> Block:
            own = replace(spec, window=window, sinks=at.tensor("self_attn.sinks", spec.heads))
            attention = SelfAttention.separate(
                at / "self_attn", width, own, rotary, qkv_bias=bias, out_bias=bias
            )
            router = Linear(at / "mlp.router", width, count, bias=True, precise=True)
            experts = Experts(at / "mlp.experts", width, inner, count, routing, bias=True)
            return Block.with_rms_norms(at, width, eps, attention, Mixture(router, experts))

        self.ops, tied = at.ops, config.get("tie_word_embeddings", False)
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied
        )
        self.blocks = [block(at / "layers" / n, window) for n, window in enumerate(windows)]
        self.final_norm = RmsNorm(at / "norm", width, eps)
