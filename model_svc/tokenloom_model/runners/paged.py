"""Runs a step as one flat batch through a native model and its paged cache."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from tokenloom_model.backends.ops import KvCache, Ops, TextModel
from tokenloom_model.cache.state import Segment
from tokenloom_model.runners.chunks import (
    ChunkReader,
    flatten,
    segment_table,
    tails,
    through,
    with_adapters,
    with_clips,
    with_wanted_batch,
)
from tokenloom_model.scheduling.plan import DraftQuery, Runner, Step
from tokenloom_model.scheduling.queries import Choice, ChunkOutput


class PagedRunner(Runner):
    def __init__(
        self, model: TextModel, ops: Ops[Any, Any], blocks: int, drafts_on: KvCache | None = None
    ):
        """With `drafts_on`, it drafts on that cache, by the model's predictor or else its copy.

        What it writes there must be computed again.
        """
        self.speculates = ops.speculates
        self._model, self._device = model, ops.device
        self._cache = drafts_on or model.new_cache(blocks)
        self.stores = [self._cache.blocks]
        self._weights = ops.drafting if drafts_on else nullcontext
        self._reader = ChunkReader(ops)
        self._pass = (model.predictor if drafts_on else None) or model
        forward = partial(self._pass.forward, cache=self._cache)
        self._forward = forward if model.hears else ops.compile(forward)
        if (ops.draft_bits or model.predictor) and not drafts_on:
            self.draft_copy = PagedRunner(model, ops, blocks, self._cache)

    @torch.inference_mode()
    def run(self, step: Step) -> list[ChunkOutput]:
        for source, target in step.copies:
            for blocks in (self._cache.blocks, *self._cache.beside):
                blocks[target] = blocks[source]
        kept = tails(step.chunks)
        batch = flatten(step.chunks, self._device, kept, self._model.layout.state_blocks)
        if self._model.narrows_early:
            batch = with_wanted_batch(batch, kept)
        if self._model.adapted:
            batch = with_adapters(batch, step.chunks, kept)
        if self._model.hears:
            batch = with_clips(batch, step.chunks)
        with self._weights():
            logits_of = through(self._pass.logits, self._forward(batch))
            return self._reader.read(step.chunks, logits_of, kept)

    @torch.inference_mode()
    def redo(self, segments: list[Segment]) -> None:
        table = segment_table([(0, each) for each in segments], self._model.layout.state_blocks)
        self._model.redo(table.to(self._device), self._cache)

    @torch.inference_mode()
    def answer_drafts(self, queries: list[DraftQuery]) -> list[list[Choice]]:
        return self._reader.answer_drafts(queries)
