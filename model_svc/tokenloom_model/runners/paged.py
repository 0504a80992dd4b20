"""Runs a step as one flat batch through a native model and its paged cache."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from tokenloom_model.backends.ops import KvCache, Ops, TextModel
from tokenloom_model.runners.chunks import ChunkReader, flatten, tails, through
from tokenloom_model.scheduling.plan import DraftQuery, Runner, Step
from tokenloom_model.scheduling.queries import Choice, ChunkOutput


class PagedRunner(Runner):
    def __init__(
        self, model: TextModel, ops: Ops[Any, Any], blocks: int, drafts_on: KvCache | None = None
    ):
        """With `drafts_on`, it runs the draft copy on that cache: what it writes must be redone."""
        self.speculates = ops.exact  # Otherwise a step's shape would show in the answers.
        self._model, self._device = model, ops.device
        self._cache = drafts_on or model.new_cache(blocks)
        self._weights = ops.drafting if drafts_on else nullcontext
        self._reader = ChunkReader(ops)
        self._forward = ops.compile(partial(model.forward, cache=self._cache))
        if ops.draft_bits and not drafts_on:
            self.draft_copy = PagedRunner(model, ops, blocks, self._cache)

    @torch.inference_mode()
    def run(self, step: Step) -> list[ChunkOutput]:
        for source, target in step.copies:
            self._cache.blocks[target] = self._cache.blocks[source]
        kept = tails(step.chunks)
        with self._weights():
            hidden = self._forward(flatten(step.chunks, self._device, kept))
            return self._reader.read(step.chunks, through(self._model.logits, hidden), kept)

    @torch.inference_mode()
    def answer_drafts(self, queries: list[DraftQuery]) -> list[list[Choice]]:
        return self._reader.answer_drafts(queries)
