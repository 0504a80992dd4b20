"""Runs a plan through Whisper: the decoder's tokens as one flat batch, and the encoder's share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch

from tokenloom_model.backends.ops import FlatBatch, Ops
from tokenloom_model.models.whisper.alignment import AlignmentSpec
from tokenloom_model.models.whisper.model import Memory, Whisper
from tokenloom_model.runners.aligner import Aligner
from tokenloom_model.runners.bound import BoundDecoder
from tokenloom_model.runners.chunks import flatten, indices
from tokenloom_model.runners.clip_encoder import ClipEncoder
from tokenloom_model.runners.surveyor import Surveyor
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.probes import Finding, Probe, Survey
from tokenloom_model.scheduling.queries import Reading


class SpeechRunner:
    def __init__(self, model: Whisper, alignment: AlignmentSpec, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._bound = BoundDecoder(model, ops, blocks)
        attention = self._bound.attention
        self._encoder = ClipEncoder(model, ops, attention)
        self._surveyor = Surveyor(model, ops, attention)
        self._aligner = Aligner(alignment, model.cache_shape, ops, attention, blocks)

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        self._bound.copy_blocks(plan)
        self._aligner.copy_blocks(plan)
        for encoding in plan.encodings:
            self._encoder.run(encoding)
        if not plan.chunks:
            return []
        batch = flatten(plan.chunks, self._bound.device)
        memory = Memory(self._bound.attention, self._by_clip(batch, plan.chunks))
        hidden, queries = self._model.forward(batch, self._bound.attention, memory)
        self._aligner.keep(plan.chunks, queries)
        readings = self._bound.read(plan, hidden)
        for chunk, reading in zip(plan.chunks, readings, strict=True):
            if probe := chunk.probe:
                reading.finding = self._find(chunk, probe)
        return readings

    def _find(self, chunk: Chunk, probe: Probe) -> Finding:
        clip = chunk.row.clip
        assert clip
        if isinstance(probe, Survey):
            return Finding(stretches=self._surveyor.stretches(clip, probe))
        output = range(probe.prompt_length, chunk.end)
        return Finding(token_ends=self._aligner.token_ends(clip, chunk.sequence.blocks, output))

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
