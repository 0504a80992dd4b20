"""Mixtral and Qwen3's expert models: Llamas whose MLPs are mixtures of experts."""

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.ops import ExpertsSpec
from tokenloom_model.config import Config
from tokenloom_model.layers.block import FeedForward
from tokenloom_model.layers.experts import Mixture
from tokenloom_model.models.base import sizes
from tokenloom_model.models.llama import Llama, Mistral, stated_window
from tokenloom_model.weights.base import Scope


class Mixtral(Mistral):
    defaults = Mistral.defaults | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}

    def mlp(self, config: Config, at: Scope, layer: int, activation: Activation) -> FeedForward:
        count, used = config.experts(8, 2)
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        return Mixture.of(at, width, inner, count, ExpertsSpec(used, activation))


class Qwen3Moe(Llama):
    defaults = sizes(width=2048, inner=6144, layers=24, heads=32, context=32_768)
    harmless = ("max_window_layers",)
    kv_heads = 4

    def mlp(self, config: Config, at: Scope, layer: int, activation: Activation) -> FeedForward:
        count, used = config.experts(128, 8)
        width, inner = config.size("hidden_size"), config.size("moe_intermediate_size", 768)
        spec = ExpertsSpec(used, activation, config.get("norm_topk_prob", False))
        dense, step = (
            config.get("mlp_only_layers", list[int]()),
            config.size("decoder_sparse_step", 1),
        )
        if layer in dense or (layer + 1) % step:
            return super().mlp(config, at, layer, activation)
        return Mixture.of(at, width, inner, count, spec)

    @staticmethod
    def windows(config: Config) -> list[int | None]:
        window, slides = stated_window(config), config.get("use_sliding_window", False)
        return config.uniform_windows(window if slides else None)
