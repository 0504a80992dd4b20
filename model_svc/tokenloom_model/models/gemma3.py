"""Gemma 3's text model: five windowed layers to each full one, and norms around every branch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block, SandwichBlock
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import HeadNorm, RmsNorm
from tokenloom_model.layers.rotary import Rotary
from tokenloom_model.models.base import MultimodalModel, sizes
from tokenloom_model.weights.base import Scope

_NOT_NATIVE = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class Gemma3(MultimodalModel):
    defaults = sizes(width=2304, inner=9216, layers=26, heads=8, context=131_072)
    defaults |= {"num_key_value_heads": 4, "sliding_window": 4096}
    implemented = ("auto_map",)
    harmless = (*MultimodalModel.harmless, "mm_tokens_*", *_NOT_NATIVE)

    @classmethod
    def runs(cls, stated: Mapping[str, Any]) -> bool:
        options = Config(cls.options(dict(stated)))
        scaling = options.optional("rope_scaling", dict)  # transformers reads no other spelling.
        odd_scaling = scaling and "rope_type" not in scaling
        return not (odd_scaling or any(map(options.values.get, _NOT_NATIVE)))

    def __init__(self, config: Config, at: Scope):
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        eps, bias = config.get("rms_norm_eps", 1e-6), config.get("attention_bias", False)
        activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        scale = config.number("query_pre_attn_scalar", 256.0) ** -0.5
        spec = replace(config.attention(head_dim=256), scale=scale)
        period, layers = config.size("sliding_window_pattern", 6), config.size("num_hidden_layers")
        sliding = [(n + 1) % period != 0 for n in range(layers)]
        windows = config.windows(config.size("sliding_window"), sliding)
        near, far = (Rotary(at.ops, config, rope, spec.head_dim) for rope in _ropes(config))

        def block(at: Scope, window: int | None) -> Block:
            attention = SelfAttention.separate(
                *(at / "self_attn", width, replace(spec, window=window), near if window else far),
                qkv_bias=bias,
                out_bias=bias,
                head_norm=HeadNorm.of_qk(at / "self_attn", spec, eps, offset=1),
            )
            mlp = Mlp.gated(at / "mlp", width, inner, activation)
            return SandwichBlock.with_four_norms(at, width, eps, attention, mlp, offset=1)

        self.ops, tied = at.ops, config.get("tie_word_embeddings", True)
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied, scale=width**0.5
        )
        self.blocks = [block(at / "layers" / n, window) for n, window in enumerate(windows)]
        self.final_norm = RmsNorm(at / "norm", width, eps, offset=1)


def _ropes(config: Config) -> tuple[Config, Config]:
    """The rotary settings of the windowed layers and of the full ones, in either spelling."""
    nested = Config(config.optional("rope_parameters", dict) or {}, "rope_parameters.")
    near = {"rope_theta": config.number("rope_local_base_freq", 1e4)}
    near |= nested.optional("sliding_attention", dict) or {}
    far = {"rope_theta": config.number("rope_theta", 1e6)}
    far |= nested.optional("full_attention", dict) or {}
    far |= config.optional("rope_scaling", dict) or {}
    return Config(near, nested.prefix), Config(far, nested.prefix)
