"""Whisper: a decoder that also attends to what its encoder made of a clip."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.cache.clip import CLIP_POSITIONS
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import Attention, CrossAttention, SelfAttention
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import LayerNorm
from tokenloom_model.models.base import Model
from tokenloom_model.models.whisper.config import refuse_other_features
from tokenloom_model.models.whisper.encoder import WhisperEncoder
from tokenloom_model.models.whisper.layers import Half
from tokenloom_model.weights.base import Scope


class DecoderBlock(NamedTuple):
    attention_norm: LayerNorm
    attention: SelfAttention
    cross_norm: LayerNorm
    cross: CrossAttention
    mlp_norm: LayerNorm
    mlp: Mlp


class Whisper(Model):
    implemented = ("is_encoder_decoder",)
    # Options for training or other heads, and those that generation_config.json decides.
    harmless = (
        *("*_layerdrop", "init_std", "mask_*", "apply_spec_augment", "num_hidden_layers"),
        *("classifier_proj_size", "use_weighted_layer_sum", "median_filter_width"),
        *("*suppress_tokens", "forced_decoder_ids"),
    )
    classes = ("WhisperForConditionalGeneration", "WhisperModel")
    purpose = "transcription"

    @classmethod
    def read_config(cls, folder: Path) -> Config:
        config = super().read_config(folder)
        if config.get("scale_embedding", False):
            raise config.refusal("scale_embedding", "which is not implemented")
        if config.size("max_source_positions", CLIP_POSITIONS) != CLIP_POSITIONS:
            raise config.refusal("max_source_positions", f"but must be {CLIP_POSITIONS}, for 30 s")
        refuse_other_features(folder)
        return config

    def __init__(self, config: Config, at: Scope):
        self.ops = at.ops
        self.encoder = WhisperEncoder(config, at / "encoder")
        half = Half(config, at := at / "decoder")
        self.vocabulary = Vocabulary(
            *(at / "embed_tokens", config.size("vocab_size"), half.width),
            tied=config.get("tie_word_embeddings", True),
            head="proj_out",
            screened=False,  # Its rules edit the logits at every step, so all are needed.
        )
        self._positions = half.positions(config.size("max_target_positions", 448))
        self.blocks = [
            DecoderBlock(
                half.norm(layer / "self_attn_layer_norm"),
                SelfAttention(
                    at.ops,
                    half.spec,
                    half.projections(layer / "self_attn", "q", "k", "v"),
                    half.projections(layer / "self_attn", "out"),
                ),
                half.norm(layer / "encoder_attn_layer_norm"),
                half.unmasked_attention(layer / "encoder_attn"),
                half.norm(layer / "final_layer_norm"),
                half.mlp(layer),
            )
            for layer in half.layers
        ]
        self.final_norm = half.norm(at / "layer_norm")

    @property
    def attention_layers(self) -> Sequence[Attention]:
        return [layer for block in self.blocks for layer in (block.attention, block.cross)]

    def write_clip(self, encoded: Tensor, batch: FlatBatch, cache: KvCache) -> None:
        """Caches each block's keys and values for a run of the encoder's output."""
        for block in self.blocks:
            block.cross.write(encoded, batch, cache)

    def forward(
        self, batch: FlatBatch, cache: KvCache, clips: FlatBatch, length: int = CLIP_POSITIONS
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns [tokens, width], and each block's cross-attention queries.

        `clips` is the same tokens with their clips' blocks, of which `length` positions are seen.
        """
        x, queries = self.vocabulary.embed(batch.token_ids), []  # [tokens, width]
        self.ops.add_rows(x, self._positions, batch.positions)
        for block in self.blocks:
            heads = block.attention(block.attention_norm(x), batch, cache)
            x = block.attention.out(heads, residual=x)
            queries.append(block.cross.query(block.cross_norm(x)))
            x = block.cross.out(block.cross(queries[-1], clips, cache, length), residual=x)
            x = block.mlp(block.mlp_norm(x), residual=x)
        return x, queries
