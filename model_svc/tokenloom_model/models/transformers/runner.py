"""Runs a step as a few left-padded passes through a transformers model."""

from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.ops import Ops
from tokenloom_model.models.transformers.cache import passes
from tokenloom_model.models.transformers.model import FallbackModel
from tokenloom_model.runners.chunks import ChunkReader
from tokenloom_model.scheduling.plan import Chunk, Runner, Step
from tokenloom_model.scheduling.queries import ChunkOutput


class FallbackRunner(Runner):
    def __init__(self, model: FallbackModel, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._reader = ChunkReader(ops)
        self._cache = model.new_cache(blocks)
        self.stores = self._cache.stores

    @torch.inference_mode()
    def run(self, step: Step) -> list[ChunkOutput]:
        for source, target in step.copies:
            self._cache.copy(source, target)
        return [output for chunks in passes(step.chunks) for output in self._run_pass(chunks)]

    def _run_pass(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        # The head runs only from the first position that some chunk reads.
        last = max(c.end - c.scored.start + 1 if c.scored else 1 for c in chunks)
        logits = self._model.logits(chunks, self._cache, last)  # [chunks, last, vocab]
        places = [(row, at) for row, c in enumerate(chunks) for at in range(c.start - c.end, 0)]

        def logits_of(tokens: list[int], best: list[int] | None) -> Tensor:
            rows, columns = zip(*(places[token] for token in tokens), strict=True)
            return logits[list(rows), list(columns)].float()

        return self._reader.read(chunks, logits_of)
