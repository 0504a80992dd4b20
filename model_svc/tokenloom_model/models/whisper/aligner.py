"""Token times: dynamic time warping over the alignment heads' cross-attention."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_model.backends.ops import CacheShape, KvCache
from tokenloom_model.cache.clip import CLIP_POSITIONS, Audio
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.models.whisper.config import AlignmentSpec
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.runners.chunks import indices, slots_in

_FIXED_POINT = 2.0**24


class Aligner:
    """Keeps those heads' queries by cache block, so that they are shared, copied and found again
    with the keys and values. The decoder then need not run a second time.
    """

    def __init__(self, model: Whisper, spec: AlignmentSpec, cache: KvCache):
        self._spec, self._ops, shape = spec, model.ops, model.cache_shape
        self._attention = [cache.layers[block.cross] for block in model.blocks]
        heads = [layer * shape.kv_heads + head for layer, head in spec.heads]
        self._heads = indices(heads, model.ops.device)
        # The last block is for padding, whose slot is -1.
        size = len(cache.blocks) + 1, BLOCK_SIZE, len(heads), shape.head_dim
        self.blocks = torch.empty(size, device=model.ops.device)
        self._queries = self.blocks.flatten(0, 1)  # [slots, heads, head_dim]

    @staticmethod
    def block_bytes(spec: AlignmentSpec, shape: CacheShape) -> int:
        return BLOCK_SIZE * len(spec.heads) * shape.head_dim * torch.float32.itemsize

    def keep(self, slots: Tensor, queries: list[Tensor]) -> None:
        """Takes each layer's cross-attention queries for the tokens in those slots."""
        heads = torch.cat(queries, 1).view(len(slots), -1, self._queries.shape[2])
        self._queries[slots] = heads.index_select(1, self._heads)

    def token_ends(self, clip: Audio, blocks: Sequence[int], output: range) -> tuple[int, ...]:
        """The query at a token looks at what follows it, so its first position is the token's end.

        As in transformers, the last token's query is not used: it ends with the one before it.
        """
        ops, asking = self._ops, output[:-1]
        if not (asking and clip.heard):
            return (0,) * len(output)
        queries = self._queries[indices(slots_in(blocks, asking), ops.device)]
        clip_blocks = indices(clip.blocks, ops.device)
        match = torch.zeros(len(asking), clip.heard, device=ops.device)
        for own, (layer, head) in zip(queries.unbind(1), self._spec.heads, strict=True):
            weights = ops.attention_weights(
                own.contiguous(), self._attention[layer], head, clip_blocks, CLIP_POSITIONS
            )
            ops.add_standardised(match, weights, self._spec.median_width)
        ends = first_columns(match.cpu().numpy())
        return (*ends, ends[-1])


def first_columns(match: NDArray[np.float32]) -> list[int]:
    """Where the path of the greatest sum enters each row. It goes from the first corner to the last
    by steps right, down, or both.

    In whole numbers a run along a row is exactly a difference of running sums, so a row takes a few
    array operations instead of a loop.
    """
    values = (match * _FIXED_POINT).astype(np.int64)
    running = values.cumsum(1)
    entry = values - running  # Becomes the best sum on entering at a column, less the running sum.
    best = running.copy()  # Becomes the best sum of a path that ends at a cell.
    for above, entering, along, row in zip(best, entry[1:], running[1:], best[1:], strict=False):
        entering[0] += above[0]
        entering[1:] += np.maximum(above[1:], above[:-1])
        np.add(np.maximum.accumulate(entering), along, out=row)

    firsts, column = [0] * len(match), match.shape[1] - 1
    for index in range(len(match) - 1, 0, -1):
        firsts[index] = column = int(entry[index, : column + 1].argmax())
        if column and best[index - 1, column - 1] > best[index - 1, column]:
            column -= 1
    return firsts
