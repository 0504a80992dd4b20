"""Applies rows' edits to their scores. As in the readout, every sum is the back end's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.ops import Ops
from tokenloom_model.scheduling.queries import Edits


def take_rows(values: Tensor, rows: list[int]) -> Tensor:
    """Takes ascending rows. If they are all there are, nothing is copied."""
    return values if len(rows) == len(values) else values[rows]


def apply_edits(
    ops: Ops[Any, Any], edits: Sequence[Edits | None], positions: Sequence[int], scores: Tensor
) -> None:
    """Takes edits and a position for each row of `scores`, and changes those in place."""
    penalties = [each.penalties if each else None for each in edits]
    if any(penalties):
        ops.penalise(scores, penalties, positions)
    pooled: dict[int, list[int]] = {}
    for row, each in enumerate(edits):
        if each:
            if each.merged:
                scores[row, each.merged[0]] = scores[row, list(each.merged)].max()
            if each.pooled_from is not None:
                pooled.setdefault(each.pooled_from, []).append(row)
    masks = [ban_mask(each, scores.shape[1]) if each else None for each in edits]
    if any(masks):
        ops.mask(scores, masks)
    for first, rows in pooled.items():
        pool = take_rows(scores[:, first:], rows).contiguous()
        together = pool.amax(1) - ops.log_softmax(pool).amax(1)  # The log of the sum of exps.
        best = scores[:, :first].amax(1).tolist()
        for row, total in zip(rows, together.tolist(), strict=True):
            if total > best[row]:
                scores[row, :first] = -torch.inf


def ban_mask(edits: Edits, size: int) -> bytes | None:
    """Every kind of ban as one mask, so that one call applies those of all rows."""
    if edits.allowed is None and not (edits.banned or edits.banned_spans):
        return edits.mask
    padded = np.full(size + -size % 32, edits.allowed is None)
    kept = padded[:size]
    if edits.allowed:
        kept[np.fromiter(edits.allowed, np.intp)] = True
    kept[np.fromiter(edits.banned, np.intp)] = False
    for span in edits.banned_spans:
        kept[span] = False
    bits = np.packbits(padded, bitorder="little")
    if edits.mask is not None:
        bits &= np.frombuffer(edits.mask, np.uint8, len(bits))
    return bits.tobytes()
