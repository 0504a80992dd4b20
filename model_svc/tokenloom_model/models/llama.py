"""Llama and SmolLM2, and the families that differ from it in options: Mistral, Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any, ClassVar

from tokenloom_model.backends.activations import Activation
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block, FeedForward
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import HeadNorm, RmsNorm
from tokenloom_model.layers.rotary import Rotary, rope_settings
from tokenloom_model.models.base import CausalModel, sizes
from tokenloom_model.weights.base import Scope


class Llama(CausalModel):
    defaults = sizes(width=4096, inner=11008, layers=32, heads=32, context=2048)
    kv_heads: ClassVar[int | None] = None  # If the key is absent. Null means all heads.

    @classmethod
    def options(cls, stated: dict[str, Any]) -> dict[str, Any]:
        options = super().options(stated)
        if cls.kv_heads and type(heads := options["num_attention_heads"]) is int:
            options.setdefault("num_key_value_heads", min(cls.kv_heads, heads))
        return options

    def __init__(self, config: Config, at: Scope):
        family = config.get("model_type", "")
        width, is_qwen3 = config.size("hidden_size"), family.startswith("qwen3")
        config.size("intermediate_size")  # Stated even if every MLP is a mixture.
        spec = config.attention(128 if family == "qwen3" else 0)
        eps, activation = config.get("rms_norm_eps", 1e-6), config.activation("hidden_act", "silu")
        bias = config.get("attention_bias", False) and (family == "llama" or is_qwen3)
        windows = self.windows(config)
        rotary = Rotary(at.ops, config, rope_settings(config, at), spec.head_dim)

        def block(at: Scope, n: int) -> Block:
            attention = SelfAttention.separate(
                *(at / "self_attn", width, replace(spec, window=windows[n]), rotary),
                qkv_bias=bias or family == "qwen2",
                out_bias=bias,
                head_norm=HeadNorm.of_qk(at / "self_attn", spec, eps) if is_qwen3 else None,
            )
            mlp = self.mlp(config, at / "mlp", n, activation)
            return Block.with_rms_norms(at, width, eps, attention, mlp)

        self.ops, tied = at.ops, config.get("tie_word_embeddings", False)
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied
        )
        self.blocks = [block(at / "layers" / n, n) for n in range(len(windows))]
        self.final_norm = RmsNorm(at / "norm", width, eps)

    def mlp(self, config: Config, at: Scope, layer: int, activation: Activation) -> FeedForward:
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        bias = config.get("mlp_bias", False) and config.get("model_type", "") == "llama"
        return Mlp.gated(at, width, inner, activation, bias=bias)

    @staticmethod
    def windows(config: Config) -> list[int | None]:
        if "sliding_window" in config and config.optional("sliding_window", int) is not None:
            raise config.refusal("sliding_window", "which model_type llama does not implement")
        return config.windows(None, [False] * config.size("num_hidden_layers"))


class Mistral(Llama):
    defaults = sizes(width=4096, inner=14336, layers=32, heads=32, context=131_072)
    kv_heads = 8

    @staticmethod
    def windows(config: Config) -> list[int | None]:
        return config.uniform_windows(stated_window(config))


class Qwen(Llama):
    defaults = sizes(width=4096, inner=22016, layers=32, heads=32, context=32_768)
    kv_heads = 32

    @staticmethod
    def windows(config: Config) -> list[int | None]:
        window, first = stated_window(config), config.get("max_window_layers", 28)
        window = window if config.get("use_sliding_window", False) else None
        layers = range(config.size("num_hidden_layers"))
        return config.windows(window, [window is not None and n >= first for n in layers])


def stated_window(config: Config) -> int | None:
    return config.optional("sliding_window", int) if "sliding_window" in config else 4096
