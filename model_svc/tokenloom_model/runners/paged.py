"""Runs a plan as one flat batch through a native model and its paged cache."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.kernels.ops import FlatBatch, Ops
from tokenloom_model.models.base import CausalModel
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Chunk, Plan
from tokenloom_model.scheduling.queries import Reading

_SCORED_ROWS = 96  # The logits of prompt tokens are made this many at a time, to bound memory.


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
        self._readout = Readout(ops)
        self._cache = ops.new_cache(model.cache_shape, blocks)
        self._attention = [
            ops.prepare_attention(spec, self._cache, layer)
            for layer, spec in enumerate(model.attention_specs)
        ]

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        for source, target in plan.copies:
            self._cache[target] = self._cache[source]
        batch = flatten(plan.chunks)
        hidden = self._model.forward(batch, self._attention)  # [tokens, width]

        readings = [Reading() for _ in plan.chunks]
        asked, scored = [], []
        for chunk, reading, end in zip(
            plan.chunks, readings, batch.starts.tolist()[1:], strict=True
        ):
            if chunk.query:
                asked.append((end - 1, chunk.query, reading))
            before = end - chunk.end - 1  # Plus a token's position: the row that predicts it.
            scored += [
                (before + at, chunk.sequence.tokens[at], chunk, reading) for at in chunk.scored
            ]

        if asked:
            logits = self._logits(hidden, [row for row, _, _ in asked])
            answers = self._readout.answer(logits, [query for _, query, _ in asked])
            for (_, _, reading), choices in zip(asked, answers, strict=True):
                reading.choices = choices
        for start in range(0, len(scored), _SCORED_ROWS):
            rows, tokens, chunks, owners = zip(*scored[start : start + _SCORED_ROWS], strict=True)
            alternatives = [chunk.row.prompt.alternatives for chunk in chunks]
            logits = self._logits(hidden, list(rows))
            logprobs = self._readout.score(logits, list(tokens), alternatives)
            for reading, logprob in zip(owners, logprobs, strict=True):
                reading.scored.append(logprob)
        return readings

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        return self._model.logits(hidden.index_select(0, _indices(rows)))  # [rows, vocab]
