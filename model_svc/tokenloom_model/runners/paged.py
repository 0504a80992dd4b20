"""Runs a plan as one flat batch through a native model and its paged cache."""

from itertools import accumulate
from typing import Any, NamedTuple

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


class _Placed(NamedTuple):
    """A chunk, where it ends in the flat batch, and what is read from it."""

    chunk: Chunk
    end: int
    reading: Reading

    def row_of(self, position: int) -> int:
        return self.end - self.chunk.end + position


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

        ends = batch.starts.tolist()[1:]
        placed = [_Placed(c, end, Reading()) for c, end in zip(plan.chunks, ends, strict=True)]
        self._answer_queries(hidden, placed)
        self._score_prompts(hidden, placed)
        return [each.reading for each in placed]

    def _answer_queries(self, hidden: Tensor, placed: list[_Placed]) -> None:
        asked = [(each, each.chunk.query) for each in placed if each.chunk.query]
        if asked:
            logits = self._logits(hidden, [each.end - 1 for each, _ in asked])
            answers = self._readout.answer(logits, [query for _, query in asked])
            for (each, _), choices in zip(asked, answers, strict=True):
                each.reading.choices = choices

    def _score_prompts(self, hidden: Tensor, placed: list[_Placed]) -> None:
        wanted = [(each, position) for each in placed for position in each.chunk.scored]
        for start in range(0, len(wanted), _SCORED_ROWS):
            part = wanted[start : start + _SCORED_ROWS]
            logprobs = self._readout.score(
                self._logits(hidden, [each.row_of(position - 1) for each, position in part]),
                [each.chunk.sequence.tokens[position] for each, position in part],
                [each.chunk.row.prompt.alternatives for each, _ in part],
            )
            for (each, _), logprob in zip(part, logprobs, strict=True):
                each.reading.scored.append(logprob)

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        return self._model.logits(hidden.index_select(0, _indices(rows)))  # [rows, vocab]
