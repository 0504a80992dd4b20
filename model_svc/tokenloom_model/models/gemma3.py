"""Gemma 3's text model: five windowed layers to each full one, and norms around every branch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tokenloom_model.backends.ops import FlatBatch
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import QkNorm, RmsNorm
from tokenloom_model.layers.rotary import Rotary
from tokenloom_model.models.base import CausalModel, sizes
from tokenloom_model.weights.base import Scope

_OF_THE_WHOLE = (
    *("model_type", "architectures", "quantization_config", "tie_word_embeddings"),
    *("vocab_size", "max_position_embeddings"),  # As the model's card reads them.
)
_NOT_NATIVE = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


@dataclass(frozen=True)
class _SandwichBlock(Block):
    after_attention: RmsNorm
    after_mlp: RmsNorm

    def finish(self, x: Tensor, heads: Tensor) -> Tensor:
        x = self.after_attention.add_to(x, self.attention.out(heads))
        return self.after_mlp.add_to(x, self.mlp(self.mlp_norm(x)))


class Gemma3(CausalModel):
    defaults = sizes(width=2304, inner=9216, layers=26, heads=8, context=131_072)
    defaults |= {"num_key_value_heads": 4, "sliding_window": 4096}
    implemented = ("auto_map",)
    harmless = ("*_token_index", "mm_tokens_*", "*_config", "cache_implementation", *_NOT_NATIVE)
    classes = (*CausalModel.classes, "ForConditionalGeneration")

    @classmethod
    def runs(cls, stated: Mapping[str, Any]) -> bool:
        options = Config(cls.options(dict(stated)))
        scaling = options.optional("rope_scaling", dict)  # transformers reads no other spelling.
        odd_scaling = scaling and "rope_type" not in scaling
        return not (odd_scaling or any(map(options.values.get, _NOT_NATIVE)))

    @classmethod
    def options(cls, stated: dict[str, Any]) -> dict[str, Any]:
        """A model that also takes images keeps the options of its text apart."""
        if (text := Config(stated).optional("text_config", dict)) is not None:
            stated = text | {k: stated[k] for k in _OF_THE_WHOLE if stated.get(k) is not None}
        return super().options(stated)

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

        def norm(at: Scope) -> RmsNorm:
            return RmsNorm(at, width, eps, offset=1)

        def block(at: Scope, window: int | None) -> Block:
            attention = SelfAttention.separate(
                *(at / "self_attn", width, replace(spec, window=window), near if window else far),
                qkv_bias=bias,
                out_bias=bias,
                qk_norm=QkNorm(at / "self_attn", spec, eps, offset=1),
            )
            return _SandwichBlock(
                attention_norm=norm(at / "input_layernorm"),
                attention=attention,
                after_attention=norm(at / "post_attention_layernorm"),
                mlp_norm=norm(at / "pre_feedforward_layernorm"),
                mlp=Mlp.gated(at / "mlp", width, inner, activation),
                after_mlp=norm(at / "post_feedforward_layernorm"),
            )

        self.ops, tied = at.ops, config.get("tie_word_embeddings", True)
        self._embedding_scale = width**0.5
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied
        )
        self.blocks = [block(at / "layers" / n, window) for n, window in enumerate(windows)]
        self.final_norm = norm(at / "norm")

    def embed(self, batch: FlatBatch) -> Tensor:
        x = super().embed(batch)
        self.ops.scale(x, self._embedding_scale)
        return x


def _ropes(config: Config) -> tuple[Config, Config]:
    """The rotary settings of the windowed layers and of the full ones, in either spelling."""
    nested = Config(config.optional("rope_parameters", dict) or {}, "rope_parameters.")
    near = {"rope_theta": config.number("rope_local_base_freq", 1e4)}
    near |= nested.optional("sliding_attention", dict) or {}
    far = {"rope_theta": config.number("rope_theta", 1e6)}
    far |= nested.optional("full_attention", dict) or {}
    far |= config.optional("rope_scaling", dict) or {}
    return Config(near, nested.prefix), Config(far, nested.prefix)
