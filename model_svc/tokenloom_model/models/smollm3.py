"""SmolLM3: a Llama in which every fourth layer has no rotary embedding."""

from dataclasses import replace

from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import RmsNorm
from tokenloom_model.layers.rotary import Rotary, rope_settings
from tokenloom_model.models.base import CausalModel, sizes
from tokenloom_model.weights.base import Scope


class SmolLm3(CausalModel):
    defaults = sizes(width=2048, inner=11008, layers=36, heads=16, context=32_768)
    defaults |= {"num_key_value_heads": 4}
    implemented = ("auto_map",)
    harmless = ("max_window_layers",)

    def __init__(self, config: Config, at: Scope):
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        spec, layers = config.attention(), config.size("num_hidden_layers")
        eps, activation = config.get("rms_norm_eps", 1e-6), config.activation("hidden_act", "silu")
        bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
        rotary = Rotary(at.ops, config, rope_settings(config, at, theta=2e6), spec.head_dim)

        interval = config.size("no_rope_layer_interval", 4)
        usual = [int((n + 1) % interval != 0) for n in range(layers)]
        rotated = config.get("no_rope_layers", usual)[:layers]  # Despite its name, 1 is rotated.
        if len(rotated) < layers or any(flag not in (0, 1) for flag in rotated):
            raise config.refusal("no_rope_layers", f"but must be {layers} of 0 or 1")
        window = config.optional("sliding_window", int)
        slides = config.get("use_sliding_window", False) and window is not None
        windows = config.windows(window, [slides and not flag for flag in rotated])

        def block(at: Scope, n: int) -> Block:
            attention = SelfAttention.separate(
                *(at / "self_attn", width, replace(spec, window=windows[n])),
                rotary if rotated[n] else None,
                qkv_bias=bias,
                out_bias=bias,
            )
            mlp = Mlp.gated(at / "mlp", width, inner, activation, bias=mlp_bias)
            return Block.with_rms_norms(at, width, eps, attention, mlp)

        self.ops, tied = at.ops, config.get("tie_word_embeddings", True)
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied
        )
        self.blocks = [block(at / "layers" / n, n) for n in range(layers)]
        self.final_norm = RmsNorm(at / "norm", width, eps)
