"""Phi-3, Phi-3.5 and Phi-4: fused projections, LongRoPE, and heads that may turn only in part."""

from dataclasses import replace

from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.linear import Linear, Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import RmsNorm
from tokenloom_model.layers.rotary import PHI3_SCALINGS, Rotary, rope_settings, turned_part
from tokenloom_model.models.base import CausalModel, sizes
from tokenloom_model.weights.base import Scope


class Phi3(CausalModel):
    defaults = sizes(width=3072, inner=8192, layers=32, heads=32, context=4096)
    defaults |= {"original_max_position_embeddings": 4096}
    implemented = ("auto_map", "partial_rotary_factor")  # The code is that of transformers' class.
    # A checkpoint that did have biases would be refused for its unused tensors.
    harmless = ("*_bias", "full_attn_mod", "interpolate_factor")

    def __init__(self, config: Config, at: Scope):
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        eps, activation = config.get("rms_norm_eps", 1e-5), config.activation("hidden_act", "silu")
        window = (
            config.size("sliding_window")
            if config.optional("sliding_window", int) is not None
            else None
        )
        spec = replace(config.attention(), window=window)
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        rope = rope_settings(config, at)
        rope.size("original_max_position_embeddings", 4096)  # Stated even with no scaling.
        for name in ("short_mscale", "long_mscale"):  # transformers passes them over.
            rope.optional(name, float)
        turned = turned_part(config, rope, spec.head_dim, 1.0)
        rotary = Rotary(at.ops, config, rope, turned, PHI3_SCALINGS)

        def block(at: Scope) -> Block:
            qkv = Linear(at / "self_attn.qkv_proj", width, queries + 2 * keys)
            out = Linear(at / "self_attn.o_proj", queries, width)
            gate_up = Linear(at / "mlp.gate_up_proj", width, 2 * inner, gated=True)
            attention = SelfAttention(at.ops, spec, qkv, out, rotary)
            mlp = Mlp(gate_up, activation, Linear(at / "mlp.down_proj", inner, width))
            return Block.with_rms_norms(at, width, eps, attention, mlp)

        self.ops, tied = at.ops, config.get("tie_word_embeddings", False)
        self.rescale_after = rotary.rescale_after
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied
        )
        self.blocks = [block(at / "layers" / n) for n in range(config.size("num_hidden_layers"))]
        self.final_norm = RmsNorm(at / "norm", width, eps)
