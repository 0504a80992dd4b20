"""Takes one clip at a time through the encoder, as much in each step as it is told."""

from collections.abc import Sequence

import torch

from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.cache.clip import CLIP_BLOCKS, CLIP_POSITIONS
from tokenloom_model.layers.attention import shared_cache
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.runners.chunks import indices
from tokenloom_model.scheduling.plan import Encoding


class ClipEncoder:
    """The work is a pass over the positions for each layer, and one that fills the clip's blocks.

    Laid end to end, the passes can be cut anywhere: once a layer's keys are written, no position
    depends on another.
    """

    def __init__(self, model: Whisper, cache: KvCache):
        self._model, self._cache, self._device = model, cache, model.ops.device
        self._scratch = shared_cache([b.attention for b in model.encoder.blocks], CLIP_BLOCKS)
        self._own_blocks = range(CLIP_BLOCKS)
        self._positions = indices(range(CLIP_POSITIONS), self._device)
        self._x = torch.empty(0)  # [positions, width], of the clip under way.

    def run(self, encoding: Encoding) -> None:
        encoder = self._model.encoder
        if encoding.start == 0:
            self._x = encoder.embed(encoding.audio.samples)
        passes = len(encoder.blocks) + 1
        for index in range(passes):
            start = max(encoding.start * passes - index * CLIP_POSITIONS, 0)
            end = min(encoding.end * passes - index * CLIP_POSITIONS, CLIP_POSITIONS)
            if start < end and index < len(encoder.blocks):
                self._run_layer(index, start, end)
            elif start < end:
                batch = self._batch(start, end, encoding.audio.blocks)
                output = encoder.final_norm(self._x[start:end])
                self._model.write_clip(output, batch, self._cache)

    def _run_layer(self, layer: int, start: int, end: int) -> None:
        block, x = self._model.encoder.blocks[layer], self._x
        if start == 0:
            whole = self._batch(0, CLIP_POSITIONS, self._own_blocks)
            block.write_keys(x, whole, self._scratch)
        batch = self._batch(start, end, self._own_blocks)
        x[start:end] = block(x[start:end], batch, self._scratch)

    def _batch(self, start: int, end: int, blocks: Sequence[int]) -> FlatBatch:
        positions = self._positions[start:end]  # They stand in for token ids, which nothing reads.
        starts = indices([0, end - start], self._device)
        return FlatBatch(positions, positions, starts, indices(blocks, self._device)[None])
