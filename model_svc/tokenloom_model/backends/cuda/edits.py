"""Applies rows' `Edits` to their scores."""

from array import array

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_model.backends.cuda.launch import INFINITY, kernel, launch
from tokenloom_model.scheduling.queries import Edits

_SPAN = tl.constexpr(512)
_MASK_SPAN = tl.constexpr(4096)


def most_words(vocab_size: int) -> int:
    """The longest that `pack_edits` can be."""
    return 6 + 5 * vocab_size + -(-vocab_size // 32)


def pack_edits(edits: Edits) -> NDArray[np.int32]:
    """Five counts, four lists of ids, the penalty and each lowering as floats, and the mask."""
    # Only speech has the other edits, and its runner applies them itself.
    assert not edits.banned_spans
    assert (edits.allowed, edits.pooled_from, edits.renormalised) == (None, None, False)
    lists = (edits.repeated, edits.lowered, edits.banned, edits.merged)
    mask = edits.mask or b""
    words = array("i", [*map(len, lists), len(mask) // 4])
    for ids in lists:
        words.extend(ids)
    words.frombytes(array("f", [edits.repetition_penalty, *edits.lowered.values()]).tobytes())
    words.frombytes(mask)
    return np.frombuffer(words, np.int32)


@kernel("offsets", "words")
def _edit(scores: tl.tensor, offsets: tl.tensor, words: tl.tensor, size: tl.constexpr) -> None:
    offset = tl.load(offsets + tl.program_id(0))
    if offset == 0:
        return
    row, counts = scores + tl.program_id(0).to(tl.int64) * size, words + offset
    repeated, lowered, banned = tl.load(counts), tl.load(counts + 1), tl.load(counts + 2)
    merged, ids = tl.load(counts + 3), counts + 5
    merged_ids = ids + repeated + lowered + banned
    floats = merged_ids + merged
    penalty = tl.load(floats).to(tl.float32, bitcast=True)

    for first in range(0, repeated, _SPAN):
        index = first + tl.arange(0, _SPAN)
        at = row + tl.load(ids + index, index < repeated, 0)
        old = tl.load(at, index < repeated, 0.0)
        tl.store(at, tl.where(old < 0, old * penalty, tl.div_rn(old, penalty)), index < repeated)
    tl.debug_barrier()  # A token may be in several lists, and so pass from thread to thread.
    for first in range(0, lowered, _SPAN):
        index = first + tl.arange(0, _SPAN)
        at = row + tl.load(ids + repeated + index, index < lowered, 0)
        amount = tl.load(floats + 1 + index, index < lowered, 0).to(tl.float32, bitcast=True)
        tl.store(at, tl.load(at, index < lowered, 0.0) - amount, index < lowered)
    tl.debug_barrier()
    if merged > 0:
        best = tl.load(row + tl.load(merged_ids))
        for other in range(1, merged):
            best = tl.maximum(best, tl.load(row + tl.load(merged_ids + other)))
        tl.debug_barrier()
        tl.store(row + tl.load(merged_ids), best)
    tl.debug_barrier()
    for first in range(0, banned, _SPAN):
        index = first + tl.arange(0, _SPAN)
        at = row + tl.load(ids + repeated + lowered + index, index < banned, 0)
        tl.store(at, -INFINITY, index < banned)
    mask, mask_words = floats + 1 + lowered, tl.load(counts + 4)
    for first in range(0, mask_words * 32, _MASK_SPAN):
        token = first + tl.arange(0, _MASK_SPAN)
        word = tl.load(mask + token // 32, token < mask_words * 32, -1)
        tl.store(row + token, -INFINITY, ((word >> (token % 32)) & 1 == 0) & (token < size))


def edit(scores: Tensor, offsets: Tensor, words: Tensor) -> None:
    """Each row's packed edits lie at its offset in `words`. An offset of 0 means none."""
    launch(_edit, (len(scores),), scores, offsets, words, scores.shape[1])
