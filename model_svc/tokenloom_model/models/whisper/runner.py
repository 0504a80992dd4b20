"""Runs a step through Whisper: the decoder's tokens as one flat batch, and the encoder's share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby

import torch

from tokenloom_model.backends.ops import FlatBatch
from tokenloom_model.models.whisper.aligner import Aligner
from tokenloom_model.models.whisper.clip_encoder import ClipEncoder
from tokenloom_model.models.whisper.config import AlignmentSpec
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.models.whisper.surveyor import Surveyor
from tokenloom_model.runners.chunks import ChunkReader, flatten, indices, through
from tokenloom_model.scheduling.plan import Chunk, Runner, Step
from tokenloom_model.scheduling.queries import ChunkOutput, Finding, Probe, Survey


class SpeechRunner(Runner):
    def __init__(self, model: Whisper, alignment: AlignmentSpec, blocks: int):
        self._model, self._device = model, model.ops.device
        self._cache = model.new_cache(blocks)
        self._reader = ChunkReader(model.ops)
        self._encoder = ClipEncoder(model, self._cache)
        self._surveyor = Surveyor(model, self._cache)
        self._aligner = Aligner(model, alignment, self._cache)

    @torch.inference_mode()
    def run(self, step: Step) -> list[ChunkOutput]:
        for source, target in step.copies:
            for blocks in (self._cache.blocks, self._aligner.blocks):
                blocks[target] = blocks[source]
        for encoding in step.encodings:
            self._encoder.run(encoding)
        if not step.chunks:
            return []
        batch = flatten(step.chunks, self._device)
        hidden, queries = self._model.forward(batch, self._cache, self._by_clip(batch, step.chunks))
        self._aligner.keep(step.chunks, queries)
        outputs = self._reader.read(step.chunks, through(self._model.logits, hidden))
        for chunk, output in zip(step.chunks, outputs, strict=True):
            if chunk.probe:
                output.finding = self._find(chunk, chunk.probe)
        return outputs

    def _find(self, chunk: Chunk, probe: Probe) -> Finding:
        assert chunk.audio
        if isinstance(probe, Survey):
            return Finding(stretches=self._surveyor.stretches(chunk.audio, probe))
        output = range(probe.prompt_length, chunk.end)
        return Finding(token_ends=self._aligner.token_ends(chunk.audio, chunk.blocks, output))

    def _by_clip(self, batch: FlatBatch, chunks: Sequence[Chunk]) -> FlatBatch:
        """A row's beams become one sequence, so that they read its clip's keys together."""
        counts, blocks = [], []
        for clip, group in groupby(chunks, lambda chunk: chunk.audio):
            assert clip
            counts.append(sum(chunk.end - chunk.start for chunk in group))
            blocks += clip.blocks
        return replace(
            batch,
            starts=indices([0, *accumulate(counts)], self._device),
            block_table=indices(blocks, self._device).view(len(counts), -1),
        )
