"""Takes one clip at a time through the encoder, as much in each step as the plan says."""

from collections.abc import Sequence
from typing import Any

import torch

from tokenloom_model.backends.ops import CacheShape, FlatBatch, Ops
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.runners.chunks import indices
from tokenloom_model.scheduling.clips import CLIP_BLOCKS, CLIP_POSITIONS, Encoding


class ClipEncoder:
    """The work is a pass over the positions for each layer, and one that fills the clip's blocks.

    Laid end to end, the passes can be cut anywhere: once a layer's keys are written, no position
    depends on another.
    """

    def __init__(self, model: Whisper, ops: Ops[Any, Any], decoder_attention: Sequence[Any]):
        self._model = model
        self._device = ops.device
        self._decoder_attention = decoder_attention
        spec = model.encoder.attention_spec
        cache = ops.new_cache(CacheShape(1, spec.kv_heads, spec.head_dim), CLIP_BLOCKS)
        self._attention = ops.prepare_attention(spec, cache, 0)  # The layers take turns.
        self._own_blocks = range(CLIP_BLOCKS)
        self._positions = indices(range(CLIP_POSITIONS), ops.device)
        self._x = torch.empty(0)  # [positions, width], of the clip under way.

    def run(self, encoding: Encoding) -> None:
        encoder = self._model.encoder
        if encoding.start == 0:
            self._x = encoder.embed(encoding.clip.samples)
        passes = encoder.depth + 1
        for index in range(passes):
            start = max(encoding.start * passes - index * CLIP_POSITIONS, 0)
            end = min(encoding.end * passes - index * CLIP_POSITIONS, CLIP_POSITIONS)
            if start < end and index < encoder.depth:
                self._run_layer(index, start, end)
            elif start < end:
                batch = self._batch(start, end, encoding.clip.blocks)
                output = encoder.output(self._x[start:end])
                self._model.write_clip(output, self._decoder_attention, batch)

    def _run_layer(self, layer: int, start: int, end: int) -> None:
        encoder, x = self._model.encoder, self._x
        if start == 0:
            whole = self._batch(0, CLIP_POSITIONS, self._own_blocks)
            encoder.write_keys(layer, x, self._attention, whole)
        batch = self._batch(start, end, self._own_blocks)
        x[start:end] = encoder.forward(layer, x[start:end], self._attention, batch)

    def _batch(self, start: int, end: int, blocks: Sequence[int]) -> FlatBatch:
        positions = self._positions[start:end]  # They stand in for token ids, which nothing reads.
        starts = indices([0, end - start], self._device)
        return FlatBatch(positions, positions, starts, indices(blocks, self._device)[None])
