"""Applies rows' edits to their scores. As in the readout, every sum is the back end's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.kernels.ops import Ops
from tokenloom_model.scheduling.queries import Edits


def apply_edits(ops: Ops[Any, Any], edits: Sequence[Edits | None], scores: Tensor) -> None:
    """Takes edits for each row of `scores`, and changes those in place."""
    pooled: dict[int, list[int]] = {}
    for row, each in enumerate(edits):
        if each:
            _apply(each, scores[row])
            if each.pooled_from is not None:
                pooled.setdefault(each.pooled_from, []).append(row)
    masks = [each.mask if each else None for each in edits]
    if any(masks):
        ops.mask(scores, masks)
    for first, rows in pooled.items():
        pool = scores[rows, first:]
        together = pool.amax(1) - ops.log_softmax(pool).amax(1)  # The log of the sum of exps.
        wins = together > scores[:, :first].amax(1)[rows]
        for row, won in zip(rows, wins.tolist(), strict=True):
            if won:
                scores[row, :first] = -torch.inf


def _apply(edits: Edits, scores: Tensor) -> None:
    if edits.repeated:
        ids = torch.tensor(list(edits.repeated), device=scores.device)
        old, penalty = scores[ids], scores.new_tensor([edits.repetition_penalty])
        scores[ids] = torch.where(old < 0, old * penalty, old / penalty)
    if edits.lowered:
        scores[list(edits.lowered)] -= scores.new_tensor(list(edits.lowered.values()))
    if edits.banned:
        scores[list(edits.banned)] = -torch.inf
    for span in edits.banned_spans:
        scores[span] = -torch.inf
    if edits.allowed is not None:
        kept = scores[list(edits.allowed)]
        scores.fill_(-torch.inf)[list(edits.allowed)] = kept
