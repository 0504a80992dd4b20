"""Answers rows' queries from their logits.

Torch is used here only to move and edit single values, which gives the same bits on any machine.
Every sum and every selection is the back end's.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.ops import Ops
from tokenloom_model.runners.edits import apply_edits, take_rows
from tokenloom_model.scheduling.queries import Choice, Logprob, Query, SamplingParams


class Readout:
    def __init__(self, ops: Ops[Any, Any]):
        self._ops = ops

    def answer(
        self, logits: Tensor, queries: Sequence[Query], positions: Sequence[int]
    ) -> list[list[Choice]]:
        """Takes the logits for the token at each position, and may change them."""
        reported = [row for row, query in enumerate(queries) if query.alternatives is not None]
        late = [row for row in reported if (edits := queries[row].edits) and edits.renormalised]
        early = sorted(set(reported).difference(late))
        searching = [row for row, query in enumerate(queries) if isinstance(query.pick, int)]
        own = self._ops.log_softmax(take_rows(logits, early)) if early else None

        answers = self._draw(logits, queries, positions) if len(searching) < len(queries) else {}
        if searching:
            logprobs = self._ops.log_softmax(take_rows(logits, searching))
            asked, where = [queries[n] for n in searching], [positions[n] for n in searching]
            found = self._candidates(logprobs, asked, where)
            answers |= dict(zip(searching, found, strict=True))
            if late:
                logits[searching] = logprobs  # Now edited, as the drawing rows' logits are.

        if own is not None:
            answers |= self._with_logprobs(answers, queries, early, own)
        if late:
            edited = self._ops.log_softmax(take_rows(logits, late))
            answers |= self._with_logprobs(answers, queries, late, edited)
        return [answers[row] for row in range(len(queries))]

    def score(self, logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprob]:
        logprobs = self._ops.log_softmax(logits)
        values = logprobs[range(len(tokens)), tokens].tolist()
        return list(map(Logprob, values, self._best(logprobs, alternatives)))

    def _draw(
        self, logits: Tensor, queries: Sequence[Query], positions: Sequence[int]
    ) -> dict[int, list[Choice]]:
        """Rows that want candidates instead are left as they are, and their draws mean nothing."""
        edits = [
            query.edits if isinstance(query.pick, SamplingParams) else None for query in queries
        ]
        apply_edits(self._ops, edits, positions, logits)
        draws = [
            SamplingParams(*query.pick[:-1], position)
            if isinstance(query.pick, SamplingParams)
            else SamplingParams()
            for query, position in zip(queries, positions, strict=True)
        ]
        tokens = self._ops.sample(logits, draws).tolist()
        return {row: [Choice(token)] if token >= 0 else [] for row, token in enumerate(tokens)}

    def _candidates(
        self, logprobs: Tensor, queries: list[Query], positions: list[int]
    ) -> list[list[Choice]]:
        apply_edits(self._ops, [query.edits for query in queries], positions, logprobs)
        counts = [query.pick for query in queries if isinstance(query.pick, int)]
        return [
            [Choice(token, score=score) for token, score in best if math.isfinite(score)]
            for best in self._best(logprobs, counts)
        ]

    def _with_logprobs(
        self,
        answers: dict[int, list[Choice]],
        queries: Sequence[Query],
        rows: list[int],
        logprobs: Tensor,
    ) -> dict[int, list[Choice]]:
        """The answers of `rows`, which each have a row of `logprobs`."""
        counts = [queries[row].alternatives or 0 for row in rows]
        size = logprobs.shape[1]
        places = [at * size + each.token for at, row in enumerate(rows) for each in answers[row]]
        values = iter(logprobs.take(logprobs.new_tensor(places, dtype=torch.int64)).tolist())
        return {
            row: [
                Choice(token, Logprob(next(values), best), score)
                for token, _, score in answers[row]
            ]
            for row, best in zip(rows, self._best(logprobs, counts), strict=True)
        }

    def _best(self, values: Tensor, counts: list[int]) -> list[tuple[tuple[int, float], ...]]:
        if not any(counts):
            return [()] * len(counts)
        ids, best = self._ops.top_k(values, max(counts))
        rows = zip(ids.tolist(), best.tolist(), counts, strict=True)
        return [tuple(zip(row[:count], scores, strict=False)) for row, scores, count in rows]
