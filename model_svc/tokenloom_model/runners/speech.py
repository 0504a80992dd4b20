"""Runs a plan through Whisper: the decoder's tokens as one flat batch, and the encoder's share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch

from tokenloom_model.kernels.ops import FlatBatch, Ops
from tokenloom_model.models.whisper import Whisper
from tokenloom_model.runners.bound import BoundDecoder
from tokenloom_model.runners.chunks import flatten, indices
from tokenloom_model.runners.clip_encoder import ClipEncoder
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import Reading


class SpeechRunner:
    def __init__(self, model: Whisper, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._bound = BoundDecoder(model, ops, blocks)
        self._encoder = ClipEncoder(model, ops, self._bound.attention)

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        self._bound.copy_blocks(plan)
        for encoding in plan.encodings:
            self._encoder.run(encoding)
        if not plan.chunks:
            return []
        batch = flatten(plan.chunks, self._bound.device)
        clips = self._by_clip(batch, plan.chunks)
        return self._bound.read(plan, self._model.forward(batch, clips, self._bound.attention))

    def _by_clip(self, batch: FlatBatch, chunks: Sequence[Chunk]) -> FlatBatch:
        """A row's beams become one sequence, so that they read its clip's keys together."""
        counts, blocks = [], []
        for clip, group in groupby(chunks, lambda chunk: chunk.row.clip):
            assert clip
            counts.append(sum(chunk.end - chunk.start for chunk in group))
            blocks += clip.blocks
        return replace(
            batch,
            starts=indices([0, *accumulate(counts)], self._bound.device),
            block_table=indices(blocks, self._bound.device).view(len(counts), -1),
        )
