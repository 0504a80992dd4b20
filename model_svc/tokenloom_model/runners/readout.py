"""Answers rows' queries from their logits.

Torch is used here only to move and edit single values, which gives the same bits on any machine.
Every sum and every selection is the back end's.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.kernels.ops import Ops
from tokenloom_model.scheduling.queries import Choice, Draw, Edits, Logprob, Query


class Readout:
    def __init__(self, ops: Ops[Any, Any]):
        self._ops = ops

    def answer(self, logits: Tensor, queries: Sequence[Query]) -> list[list[Choice]]:
        """Takes a row of logits for each query, and may change them."""
        reported = [row for row, query in enumerate(queries) if query.alternatives is not None]
        searching = [row for row, query in enumerate(queries) if isinstance(query.pick, int)]
        own = self._ops.log_softmax(logits[reported]) if reported else logits[:0]

        answers = self._draw(logits, queries) if len(searching) < len(queries) else {}
        if searching:
            found = self._candidates(logits[searching], [queries[row] for row in searching])
            answers |= dict(zip(searching, found, strict=True))

        counts = [queries[row].alternatives or 0 for row in reported]
        for row, logprobs, best in zip(reported, own, self._best(own, counts), strict=True):
            values = logprobs[[choice.token for choice in answers[row]]].tolist()
            answers[row] = [
                choice._replace(logprob=Logprob(value, best))
                for choice, value in zip(answers[row], values, strict=True)
            ]
        return [answers[row] for row in range(len(queries))]

    def score(self, logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprob]:
        logprobs = self._ops.log_softmax(logits)
        values = logprobs[range(len(tokens)), tokens].tolist()
        return list(map(Logprob, values, self._best(logprobs, alternatives)))

    def _draw(self, logits: Tensor, queries: Sequence[Query]) -> dict[int, list[Choice]]:
        """Rows that want candidates instead are left as they are, and their draws mean nothing."""
        for row, query in enumerate(queries):
            if query.edits and isinstance(query.pick, Draw):
                _apply(query.edits, logits[row])
        draws = [query.pick if isinstance(query.pick, Draw) else Draw() for query in queries]
        tokens = self._ops.sample(logits, draws).tolist()
        return {row: [Choice(token)] if token >= 0 else [] for row, token in enumerate(tokens)}

    def _candidates(self, logits: Tensor, queries: list[Query]) -> list[list[Choice]]:
        logprobs = self._ops.log_softmax(logits)
        for row, query in enumerate(queries):
            if query.edits:
                _apply(query.edits, logprobs[row])
        counts = [query.pick for query in queries if isinstance(query.pick, int)]
        return [
            [Choice(token, score=score) for token, score in best if math.isfinite(score)]
            for best in self._best(logprobs, counts)
        ]

    def _best(self, values: Tensor, counts: list[int]) -> list[tuple[tuple[int, float], ...]]:
        if not any(counts):
            return [()] * len(counts)
        ids, best = self._ops.top_k(values, max(counts))
        rows = zip(ids.tolist(), best.tolist(), counts, strict=True)
        return [tuple(zip(row[:count], scores, strict=False)) for row, scores, count in rows]


def _apply(edits: Edits, scores: Tensor) -> None:
    if edits.repeated:
        ids = torch.tensor(list(edits.repeated), device=scores.device)
        old, penalty = scores[ids], scores.new_tensor([edits.repetition_penalty])
        scores[ids] = torch.where(old < 0, old * penalty, old / penalty)
    if edits.lowered:
        scores[list(edits.lowered)] -= scores.new_tensor(list(edits.lowered.values()))
    if edits.banned:
        scores[list(edits.banned)] = -torch.inf
