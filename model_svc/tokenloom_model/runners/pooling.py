"""Runs a step of texts as one flat batch, and gives a vector for each that it finishes."""

from dataclasses import replace
from functools import partial

import torch

from tokenloom_model.backends.ops import StepLimits
from tokenloom_model.models.bert import Bert
from tokenloom_model.models.pooled import Pooled
from tokenloom_model.runners.chunks import flatten, indices, with_wanted_batch
from tokenloom_model.scheduling.plan import Runner, Step
from tokenloom_model.scheduling.queries import ChunkOutput, Finding, Pool


class PoolingRunner(Runner):
    def __init__(self, model: Pooled, blocks: int, limits: StepLimits):
        self._model, self._body, ops = model, model.body, model.body.ops
        self._cache, self._device = self._body.new_cache(blocks), ops.device
        self._forward = ops.compile(partial(self._body.forward, cache=self._cache))
        self.stores = [self._cache.blocks]

    @torch.inference_mode()
    def run(self, step: Step) -> list[ChunkOutput]:
        for source, target in step.copies:
            self._cache.blocks[target] = self._cache.blocks[source]
        body, chunks, device = self._body, step.chunks, self._device
        batch = flatten(chunks, device, state_blocks=body.layout.state_blocks)
        wanted, counts, places, pools, row = list[int](), [], list[int](), [], 0
        for chunk in chunks:
            counts.append(0)
            if isinstance(pool := chunk.probe, Pool):
                own = self._model.wanted(chunk.end)
                wanted += range(row + own.start - chunk.start, row + own.stop - chunk.start)
                counts[-1] = len(own)
                pools.append(pool)
                if isinstance(body, Bert):
                    places += body.places_of(chunk.tokens, pool.second_from)
            row += chunk.end - chunk.start
        batch = replace(batch, wanted=indices(wanted, device))
        if isinstance(body, Bert):
            batch = replace(batch, rotary_rows=indices(places, device))
        elif body.narrows_early:
            batch = with_wanted_batch(batch, counts)
        hidden, sizes = self._forward(batch), [pool.dimensions for pool in pools]
        vectors = iter(self._model.vectors(hidden, [*filter(None, counts)], sizes) if pools else ())
        return [
            ChunkOutput(finding=Finding(vector=next(vectors).tobytes()) if count else None)
            for count in counts
        ]
