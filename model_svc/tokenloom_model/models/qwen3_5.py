"""Qwen3.5: three gated delta nets to each layer of gated attention, with MLPs or with experts."""

from typing import Any

from tokenloom_model.backends.ops import ExpertsSpec
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block, FeedForward, Mixer
from tokenloom_model.layers.experts import Mixture, SharedExpert
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import HeadNorm, RmsNorm
from tokenloom_model.layers.predictor import Predictor
from tokenloom_model.layers.recurrent import GatedDeltaNet
from tokenloom_model.layers.rotary import Rotary, rope_settings, turned_part
from tokenloom_model.models.base import MultimodalModel
from tokenloom_model.weights.base import PREDICTOR, Scope

_USUAL = {"num_attention_heads": 16, "max_position_embeddings": 32_768}
_USUAL |= {"linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_USUAL |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# transformers does not read these, and has only one way.
_FIXED: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "norm_topk_prob": (True,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
}


class Qwen35(MultimodalModel):
    defaults = _USUAL | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}
    defaults |= {"num_key_value_heads": 4}
    implemented = ("partial_rotary_factor",)
    harmless = (*MultimodalModel.harmless, "mtp_*", "intermediate_size", *_FIXED)

    def __init__(self, config: Config, at: Scope):
        config.refuse_others(_FIXED)
        self._config, self._width = config, (width := config.size("hidden_size"))
        self._eps, self._spec = config.get("rms_norm_eps", 1e-6), config.attention(head_dim=256)
        self._activation = config.activation("hidden_act", "silu")
        rope = rope_settings(config, at)
        # These say how an image's positions share a head. A text has only one for each token.
        rope.optional("mrope_section", list), rope.optional("mrope_interleaved", bool)
        is_null = config.values.get("partial_rotary_factor", 0) is None
        turned = turned_part(config, rope, self._spec.head_dim, 1.0 if is_null else 0.25)
        self._rotary = Rotary(at.ops, config, rope, turned)

        period, layers = config.size("full_attention_interval", 4), config.size("num_hidden_layers")
        recurrent = config.layers_of(
            "linear_attention", [(n + 1) % period != 0 for n in range(layers)]
        )
        if all(recurrent):
            raise config.refusal("layer_types", "but at least one layer must be full_attention")
        self.ops, tied = at.ops, config.get("tie_word_embeddings", False)
        self.vocabulary = Vocabulary(
            at / "embed_tokens", config.size("vocab_size"), width, tied=tied
        )
        self.blocks = [self._block(at / "layers" / n, each) for n, each in enumerate(recurrent)]
        self.final_norm = RmsNorm(at / "norm", width, self._eps, offset=1)

    def load_predictor(self, at: Scope) -> None:
        at /= PREDICTOR
        if at.weights.has_predictor and not self._config.values.get("mtp_use_dedicated_embeddings"):
            block = self._block(at / "layers" / 0, recurrent=False)
            self.predictor = Predictor(at, self._width, self._eps, block, self.vocabulary)

    def _block(self, at: Scope, recurrent: bool) -> Block:
        config, width, eps = self._config, self._width, self._eps
        mixer: Mixer
        if recurrent:
            mixer = GatedDeltaNet(at / "linear_attn", config, width, eps, self._activation)
        else:
            bias = config.get("attention_bias", False)
            mixer = SelfAttention.separate(
                *(at / "self_attn", width, self._spec, self._rotary),
                qkv_bias=bias,
                out_bias=bias,
                head_norm=HeadNorm.of_qk(at / "self_attn", self._spec, eps, offset=1),
                gated=True,
            )
        return Block.with_rms_norms(at, width, eps, mixer, self._mlp(at / "mlp"), offset=1)

    def _mlp(self, at: Scope) -> FeedForward:
        return Mlp.gated(at, self._width, self._config.size("intermediate_size"), self._activation)


class Qwen35Moe(Qwen35):
    defaults = _USUAL | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}

    def _mlp(self, at: Scope) -> FeedForward:
        config, width, activation = self._config, self._width, self._activation
        (count, used), inner = config.experts(256, 8), config.size("moe_intermediate_size", 512)
        shared = SharedExpert(
            at, width, config.size("shared_expert_intermediate_size", 512), activation
        )
        return Mixture.of(at, width, inner, count, ExpertsSpec(used, activation), shared)
