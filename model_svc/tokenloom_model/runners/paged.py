"""Runs a plan as one flat batch through a native model and its paged cache."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.kernels.ops import FlatBatch, Ops
from tokenloom_model.models.base import CausalModel
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.rows import Reading


def _indices(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


def flatten(chunks: list[Chunk]) -> FlatBatch:
    tokens: list[int] = []
    positions: list[int] = []
    table = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for chunk, blocks in zip(chunks, table, strict=True):
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        blocks[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
    starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
    return FlatBatch(
        _indices(tokens), _indices(positions), _indices(starts), torch.from_numpy(table)
    )


class PagedRunner:
    def __init__(self, model: CausalModel, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._ops = ops
        cache = ops.new_cache(model.cache_shape, blocks)
        self._attention = [
            ops.prepare_attention(spec, cache, layer)
            for layer, spec in enumerate(model.attention_specs)
        ]

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading | None]:
        batch = flatten(plan.chunks)
        hidden = self._model.forward(batch, self._attention)  # [tokens, width]
        ends = accumulate(chunk.end - chunk.start for chunk in plan.chunks)
        last = [end - 1 for end, chunk in zip(ends, plan.chunks, strict=True) if chunk.catches_up]
        logits = self._model.logits(hidden.index_select(0, _indices(last)))  # [readings, vocab]
        readings = iter(self._read(logits))
        return [next(readings) if chunk.catches_up else None for chunk in plan.chunks]

    def _read(self, logits: Tensor) -> list[Reading]:
        return [
            Reading(token if token >= 0 else None) for token in self._ops.argmax(logits).tolist()
        ]
