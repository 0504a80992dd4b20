"""Runs a plan through Whisper: the decoder's tokens as one flat batch, and the encoder's share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.kernels.ops import FlatBatch, Ops
from tokenloom_model.models.whisper import Whisper
from tokenloom_model.runners.chunks import flatten, indices, read_chunks
from tokenloom_model.runners.clip_encoder import ClipEncoder
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import Reading


class SpeechRunner:
    def __init__(self, model: Whisper, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._device = ops.device
        self._readout = Readout(ops)
        self._cache = ops.new_cache(model.cache_shape, blocks)
        self._attention = [
            ops.prepare_attention(spec, self._cache, layer)
            for layer, spec in enumerate(model.attention_specs)
        ]
        self._encoder = ClipEncoder(model, ops, self._attention)

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        for source, target in plan.copies:
            self._cache[target] = self._cache[source]
        for encoding in plan.encodings:
            self._encoder.run(encoding)
        if not plan.chunks:
            return []
        batch = flatten(plan.chunks, self._device)
        hidden = self._model.forward(batch, self._by_clip(batch, plan.chunks), self._attention)

        def logits_of(rows: list[int]) -> Tensor:
            return self._model.logits(hidden.index_select(0, indices(rows, self._device)))

        return read_chunks(self._readout, plan.chunks, logits_of)

    def _by_clip(self, batch: FlatBatch, chunks: Sequence[Chunk]) -> FlatBatch:
        """A row's beams become one sequence, so that they read its clip's keys together."""
        counts, blocks = [], []
        for clip, group in groupby(chunks, lambda chunk: chunk.row.clip):
            assert clip
            counts.append(sum(chunk.end - chunk.start for chunk in group))
            blocks += clip.blocks
        return replace(
            batch,
            starts=indices([0, *accumulate(counts)], self._device),
            block_table=indices(blocks, self._device).view(len(counts), -1),
        )
