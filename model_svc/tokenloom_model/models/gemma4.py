"""Gemma 4's text model. To Gemma 3 it adds wider heads in its full layers and, by its size, layers
that share keys and values, per-layer embeddings, or experts beside each MLP.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, ExpertsSpec, FlatBatch, KvCache
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import SandwichBlock
from tokenloom_model.layers.experts import Experts
from tokenloom_model.layers.linear import Linear, Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import HeadNorm, RmsNorm
from tokenloom_model.layers.per_layer import PerLayerEmbedding
from tokenloom_model.layers.rotary import GEMMA4_SCALINGS, Rotary
from tokenloom_model.models.base import MultimodalModel, sizes
from tokenloom_model.weights.base import Scope

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_BY_LAYER = {"head_dim", "num_key_value_heads"}


class _SideExperts:
    """They take the residual stream through norms of their own, and join the MLP's result."""

    def __init__(self, at: Scope, config: Config, width: int, eps: float):
        count, used = config.experts(0, 0, used="top_k_experts")
        activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        spec = ExpertsSpec(used, activation, scales=at.tensor("router.per_expert_scale", count))
        self.experts = Experts(
            at / "experts", width, config.size("moe_intermediate_size"), count, spec
        )
        self._ops, self._eps = at.ops, eps
        self._router_scale = at.tensor("router.scale", width) * width**-0.5
        self._router = Linear(at / "router.proj", width, count, precise=True)
        self._norm = RmsNorm(at / "pre_feedforward_layernorm_2", width, eps)
        self._after_mlp = RmsNorm(at / "post_feedforward_layernorm_1", width, eps)
        self._after = RmsNorm(at / "post_feedforward_layernorm_2", width, eps)

    def add_to(self, from_mlp: Tensor, x: Tensor) -> Tensor:
        scores = self._router(self._ops.rms_norm(x, self._router_scale, self._eps))
        self._after_mlp.in_place(from_mlp)
        return self._after.add_to(from_mlp, self.experts(self._norm(x), scores))


@dataclass(frozen=True)
class _Block(SandwichBlock):
    side: _SideExperts | None = None
    scalar: float = 1.0

    @property
    def experts(self) -> Experts | None:
        return self.side.experts if self.side else None

    def feed_forward(self, x: Tensor) -> Tensor:
        y = super().feed_forward(x)
        return self.side.add_to(y, x) if self.side else y


class Gemma4(MultimodalModel):
    defaults = sizes(width=2304, inner=9216, layers=30, heads=8, context=131_072)
    defaults |= {
        "num_key_value_heads": 4,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    }
    implemented = ("final_logit_softcapping", "per_layer_config")
    harmless = (*MultimodalModel.harmless, "use_bidirectional_attention", "*_per_layer_input")
    # Stated even where unused.
    harmless += ("*_experts", "*_intermediate_size", "*global_*", "vision_*")
    blocks: list[_Block]

    @classmethod
    def runs(cls, stated: Mapping[str, Any]) -> bool:
        options = Config(cls.options(dict(stated)))
        by_layer = (options.optional("per_layer_config", dict) or {}).values()
        usual = all(isinstance(each, dict) and each.keys() <= _BY_LAYER for each in by_layer)
        return usual and options.values.get("use_bidirectional_attention") != "all"

    def __init__(self, config: Config, at: Scope):
        width, inner = config.size("hidden_size"), config.size("intermediate_size")
        eps, bias = config.get("rms_norm_eps", 1e-6), config.get("attention_bias", False)
        activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        specs, keys_as_values = _attention_specs(config), config.get("attention_k_eq_v", False)
        has_experts = config.get("enable_moe_block", False)
        widening = 2 if config.get("use_double_wide_mlp", False) else 1
        ropes = Config(config.optional("rope_parameters", dict) or _ROPES, "rope_parameters.")
        writers: dict[int | None, SelfAttention] = {}  # The last of each window.

        @cache
        def rotary(windowed: bool, dim: int) -> Rotary:
            kind = "sliding_attention" if windowed else "full_attention"
            settings = ropes.get(kind, dict[str, Any]()) | (
                {} if windowed else at.weights.rotary_settings()
            )
            return Rotary(
                at.ops, config, Config(settings, f"{ropes.prefix}{kind}."), dim, GEMMA4_SCALINGS
            )

        def block(at: Scope, spec: AttentionSpec) -> _Block:
            attention = SelfAttention.separate(
                *(at / "self_attn", width, spec, rotary(bool(spec.window), spec.head_dim)),
                qkv_bias=bias,
                out_bias=bias,
                head_norm=HeadNorm.of_qk(at / "self_attn", spec, eps, and_values=True),
                keys_as_values=keys_as_values and not spec.window,
                source=writers[spec.window] if spec.borrows else None,
            )
            if spec.borrows:  # The published files have them all the same.
                at.weights.pass_over(*((at / "self_attn" / of).name for of in ("k_", "v_")))
            else:
                writers[spec.window] = attention
            mlp = Mlp.gated(
                at / "mlp", width, inner * (widening if spec.borrows else 1), activation
            )
            side = _SideExperts(at, config, width, eps) if has_experts else None
            plain = _Block.with_four_norms(at, width, eps, attention, mlp)
            return replace(plain, side=side, scalar=float(at.tensor("layer_scalar", 1)))

        self.ops, vocab_size = at.ops, config.size("vocab_size")
        self.vocabulary = Vocabulary(
            *(at / "embed_tokens", vocab_size, width),
            tied=config.get("tie_word_embeddings", True),
            scale=width**0.5,
            cap=config.optional("final_logit_softcapping", float)
            and config.number("final_logit_softcapping"),
        )
        self._per_layer = None
        if config.get("hidden_size_per_layer_input", 0):
            if (tokens := config.size("vocab_size_per_layer_input", 262_144)) < vocab_size:
                raise config.refusal(
                    "vocab_size_per_layer_input", f"but there are {vocab_size} tokens"
                )
            size = config.size("hidden_size_per_layer_input")
            self._per_layer = PerLayerEmbedding(
                at, tokens, len(specs), width, size, eps, activation
            )
            self.unread_values = self._per_layer.table.values
        self.blocks = [block(at / "layers" / n, spec) for n, spec in enumerate(specs)]
        self.final_norm = RmsNorm(at / "norm", width, eps)
        self._last_writer = sum(not spec.borrows for spec in specs) - 1
        self.narrows_early = specs[-1].borrows

    def passes(self, batch: FlatBatch, cache: KvCache) -> Iterator[Tensor]:
        x = self.embed(batch)
        inputs = self._per_layer(x, batch.token_ids) if self._per_layer else x
        for n, block in enumerate(self.blocks):
            heads = block.attend(x, batch, cache)
            # Once all keys and values are written, nothing needs the tokens that are not wanted.
            if n == self._last_writer and (wanted := batch.wanted) is not None:
                x, heads, inputs = (self.ops.take_rows(each, wanted) for each in (x, heads, inputs))
                batch = batch.wanted_batch or batch
            x = block.finish(x, heads)
            if self._per_layer:
                x = self._per_layer.add_to(x, inputs, n)
            self.ops.scale(x, block.scalar)
            yield x


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {"max_position_embeddings": 262_144, "sliding_window": 1024}
    defaults |= {"hidden_size_per_layer_input": 0}


def _attention_specs(config: Config) -> list[AttentionSpec]:
    layers, shared = config.size("num_hidden_layers"), config.get("num_kv_shared_layers", 0)
    sliding = [(n + 1) % 6 != 0 for n in range(layers)]
    windows = config.windows(config.size("sliding_window"), sliding)
    windows[-1] = None  # As in transformers.
    wide: dict[str, Any] = {"head_dim": config.size("global_head_dim", 512)}
    kv_heads = config.optional("num_global_key_value_heads", int)
    if kv_heads is not None and config.get("attention_k_eq_v", False):
        wide["num_key_value_heads"] = kv_heads
    by_layer = {str(n): wide for n, window in enumerate(windows) if not window}
    if (stated := config.optional("per_layer_config", dict)) is not None:
        by_layer = {key.lstrip("0") or "0": each for key, each in stated.items()}
    usual, specs = config.attention(head_dim=256), list[AttentionSpec]()
    for n, window in enumerate(windows):
        own = (
            Config({**config.values, **by_layer[str(n)]}).attention(256)
            if str(n) in by_layer
            else usual
        )
        specs.append(replace(own, scale=1.0, window=window, borrows=n >= layers - shared))
    writers = {spec.window: replace(spec, borrows=True) for spec in specs if not spec.borrows}
    if shared < 0 or any(spec.borrows and writers.get(spec.window) != spec for spec in specs):
        raise config.refusal("num_kv_shared_layers", "but each needs an earlier layer of its kind")
    return specs
