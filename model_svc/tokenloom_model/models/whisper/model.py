"""Whisper: a decoder that also attends to what its encoder made of a clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom_model.backends.ops import CacheShape, FlatBatch, Ops
from tokenloom_model.config import Config
from tokenloom_model.models.whisper.encoder import WhisperEncoder
from tokenloom_model.models.whisper.layers import FeedForward, LayerReader, Norm, SplitAttention
from tokenloom_model.scheduling.clips import CLIP_POSITIONS
from tokenloom_model.weights.base import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Any
    attention_out: Any
    cross: SplitAttention
    feed_forward: FeedForward


class Memory(NamedTuple):
    """What cross-attention sees: the first `length` positions of each sequence's blocks."""

    attention: Sequence[Any]
    batch: FlatBatch  # The decoder's tokens, with the blocks of the clips that they attend to.
    length: int = CLIP_POSITIONS


class Whisper:
    """A clip's keys and values have the shape of the decoder's own, so one cache holds both."""

    def __init__(self, config: Config, weights: Weights, ops: Ops[Any, Any]):
        self.encoder = WhisperEncoder(config, weights, ops)
        read = LayerReader("decoder", config, weights, ops)
        spec = read.attention_spec
        self.attention_specs = [spec] * len(read.layers)
        self.cache_shape = CacheShape(len(read.layers), spec.kv_heads, spec.head_dim)
        self._ops = ops
        self._embedding, self._head = weights.embedding_and_head(
            "decoder.embed_tokens",
            (config.size("vocab_size"), read.width),
            config.get("tie_word_embeddings", True),
            "proj_out",
        )
        self._positions = read.positions(config.size("max_target_positions", 448))
        self._layers = [
            Layer(
                read.norm(f"{at}.self_attn_layer_norm"),
                read.projections(f"{at}.self_attn", "q", "k", "v"),
                read.projections(f"{at}.self_attn", "out"),
                read.split_attention(f"{at}.encoder_attn"),
                read.feed_forward(at),
            )
            for at in read.layers
        ]
        self._final_norm = read.norm("layer_norm")

    def write_clip(self, encoded: Tensor, attention: Sequence[Any], batch: FlatBatch) -> None:
        """Caches each layer's keys and values for a run of the encoder's output."""
        for layer, cached in zip(self._layers, attention, strict=True):
            self._ops.write_cache(self._ops.linear(encoded, layer.cross.kv), cached, batch)

    def forward(
        self, batch: FlatBatch, attention: Sequence[Any], memory: Memory
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns [tokens, width], and each layer's queries of the memory."""
        ops, queries = self._ops, []
        x = ops.embed(self._embedding, batch.token_ids)  # [tokens, width]
        x += self._positions.index_select(0, batch.positions)
        for layer, cached, clip in zip(self._layers, attention, memory.attention, strict=True):
            qkv = ops.linear(ops.layer_norm(x, *layer.attention_norm), layer.qkv)
            x = ops.linear(ops.attention(qkv, cached, batch), layer.attention_out, residual=x)
            queries.append(ops.linear(ops.layer_norm(x, *layer.cross.norm), layer.cross.query))
            heard = ops.full_attention(queries[-1], clip, memory.batch, memory.length)
            x = layer.feed_forward(ops.linear(heard, layer.cross.out, residual=x))
        return x, queries

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        return self.logits_by(self._head, hidden)

    def head_for(self, tokens: Sequence[int]) -> Any:
        """A head that gives only these tokens' logits."""
        ids = torch.tensor(tokens, dtype=torch.int32, device=self._ops.device)
        return self._ops.prepare_linear(self._ops.embed(self._head, ids))

    def logits_by(self, head: Any, hidden: Tensor) -> Tensor:
        return self._ops.linear(self._ops.layer_norm(hidden, *self._final_norm), head)
