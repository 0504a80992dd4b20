"""Runs a step through Whisper: the encoder's share, and the decoder as any text model is run."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_model.backends.ops import FlatBatch, KvCache, StepLimits
from tokenloom_model.models.whisper.aligner import Aligner
from tokenloom_model.models.whisper.clip_encoder import ClipEncoder
from tokenloom_model.models.whisper.config import AlignmentSpec
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.models.whisper.surveyor import Surveyor
from tokenloom_model.scheduling.plan import Chunk, Runner, Step
from tokenloom_model.scheduling.queries import Alignment, ChunkOutput, Finding, Probe, Survey


class _Decoder:
    """A `TextModel` on a cache that the encoder writes to as well."""

    hears, narrows_early, adapted, predictor = True, False, False, None

    def __init__(self, model: Whisper, cache: KvCache, aligner: Aligner):
        self.layout, self.logits = model.layout, model.logits
        self._model, self._aligner = model, aligner
        self._cache = cache._replace(beside=(aligner.blocks,))

    def new_cache(self, blocks: int) -> KvCache:
        return self._cache

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        assert batch.clips
        assert batch.slots is not None
        x, queries = self._model.forward(batch, cache, batch.clips)
        self._aligner.keep(batch.slots, queries)
        return x if batch.wanted is None else self._model.ops.take_rows(x, batch.wanted)

    def redo(self, segments: Tensor, cache: KvCache) -> None:
        pass  # It has no recurrent layers.


class SpeechRunner(Runner):
    def __init__(self, model: Whisper, alignment: AlignmentSpec, blocks: int, limits: StepLimits):
        cache = model.new_cache(blocks)
        self._encoder = ClipEncoder(model, cache)
        self._surveyor = Surveyor(model, cache)
        self._aligner = Aligner(model, alignment, cache)
        self._decoder = model.ops.new_runner(_Decoder(model, cache, self._aligner), blocks, limits)
        self.overlaps = self._decoder.overlaps

    def run(self, step: Step) -> list[ChunkOutput]:
        self._encode(step)
        return self._with_findings(step, self._decoder.run(step)) if step.chunks else []

    def start(self, step: Step) -> None:
        self._encode(step)
        if step.chunks:
            self._decoder.start(step)

    def read(self, step: Step) -> Callable[[], list[ChunkOutput]]:
        wait = self._decoder.read(step) if step.chunks else list
        return lambda: self._with_findings(step, wait())

    @torch.inference_mode()
    def _encode(self, step: Step) -> None:
        for encoding in step.encodings:
            self._encoder.run(encoding)

    @torch.inference_mode()
    def _with_findings(self, step: Step, outputs: list[ChunkOutput]) -> list[ChunkOutput]:
        for chunk, output in zip(step.chunks, outputs, strict=True):
            if chunk.probe:
                output.finding = self._find(chunk, chunk.probe)
        return outputs

    def _find(self, chunk: Chunk, probe: Probe) -> Finding:
        assert chunk.audio
        if isinstance(probe, Survey):
            return Finding(stretches=self._surveyor.stretches(chunk.audio, probe))
        assert isinstance(probe, Alignment)
        output = range(probe.prompt_length, chunk.end)
        return Finding(token_ends=self._aligner.token_ends(chunk.audio, chunk.blocks, output))
