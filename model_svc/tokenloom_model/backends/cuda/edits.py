"""Applies rows' merges and bans to their scores."""

import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import INFINITY, kernel, launch
from tokenloom_model.cache.table import ints
from tokenloom_model.runners.edits import ban_mask
from tokenloom_model.scheduling.queries import Edits

_SPAN = tl.constexpr(512)
_MASK_SPAN = tl.constexpr(4096)


def most_words(vocab_size: int) -> int:
    """The longest that `pack` can be."""
    return 3 + 2 * vocab_size + -(-vocab_size // 32)


def pack(edits: Edits, vocab_size: int) -> bytes:
    """Three counts, the merged ids, the banned ids and the mask; or nothing."""
    banned, mask = edits.banned, edits.mask or b""
    if edits.allowed is not None or edits.banned_spans:
        banned, mask = (), ban_mask(edits, vocab_size) or b""
    if not (edits.merged or banned or mask):
        return b""
    counts = len(edits.merged), len(banned), len(mask) // 4
    return ints([*counts, *edits.merged, *banned]).tobytes() + mask


@kernel("offsets", "words")
def _edit(scores: tl.tensor, offsets: tl.tensor, words: tl.tensor, size: tl.constexpr) -> None:
    offset = tl.load(offsets + tl.program_id(0))
    if offset == 0:
        return
    row, counts = scores + tl.program_id(0).to(tl.int64) * size, words + offset
    merged, banned, mask_words = tl.load(counts), tl.load(counts + 1), tl.load(counts + 2)
    ids = counts + 3
    if merged > 0:
        best = tl.load(row + tl.load(ids))
        for other in range(1, merged):
            best = tl.maximum(best, tl.load(row + tl.load(ids + other)))
        tl.debug_barrier()
        tl.store(row + tl.load(ids), best)
    tl.debug_barrier()  # A token may be in several lists, and so pass from thread to thread.
    for first in range(0, banned, _SPAN):
        index = first + tl.arange(0, _SPAN)
        at = row + tl.load(ids + merged + index, index < banned, 0)
        tl.store(at, -INFINITY, index < banned)
    for first in range(0, mask_words * 32, _MASK_SPAN):
        token = first + tl.arange(0, _MASK_SPAN)
        word = tl.load(ids + merged + banned + token // 32, token < mask_words * 32, -1)
        tl.store(row + token, -INFINITY, ((word >> (token % 32)) & 1 == 0) & (token < size))


def edit(scores: Tensor, offsets: Tensor, words: Tensor) -> None:
    """Each row's packed edits lie at its offset in `words`. An offset of 0 means none."""
    launch(_edit, (len(scores),), scores, offsets, words, scores.shape[1])
