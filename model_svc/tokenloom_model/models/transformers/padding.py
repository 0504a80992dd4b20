"""Lays a step's chunks out as the left-padded batches that a transformers model takes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.scheduling.plan import Chunk

# One more pass costs about as much as computing, or attending to, this much padding.
_SPARE_TOKENS = 32
_SPARE_COLUMNS = 4096
_MOST_COLUMNS = 32_768  # Over all the rows of a pass: bounds the keys that a layer gathers.


def passes(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Neighbours of like size go together. The order stays, as a chunk may read an earlier one."""
    first = tokens = columns = most_tokens = most_columns = 0
    for at, chunk in enumerate(chunks):
        size, rows = chunk.end - chunk.start, at - first + 1
        tokens, most_tokens = tokens + size, max(most_tokens, size)
        columns, most_columns = columns + chunk.end, max(most_columns, chunk.end)
        if rows > 1 and (
            rows * most_tokens > 1.25 * tokens + _SPARE_TOKENS
            or rows * most_columns > min(2 * columns + _SPARE_COLUMNS, _MOST_COLUMNS)
        ):
            yield chunks[first:at]
            first, tokens, most_tokens, columns, most_columns = at, size, size, chunk.end, chunk.end
    yield chunks[first:]


@dataclass(frozen=True)
class PaddedBatch:
    """Each row ends at the last column, and the last `window` columns are computed.

    A chunk shorter than the window is run with the tokens before it, whose results are dropped.
    So padding is only ever on the left, where sliding windows and ALiBi expect it.
    """

    token_ids: Tensor  # [rows, window]
    positions: Tensor  # [rows, window]
    mask: Tensor  # [rows, columns], 0 for padding
    slots: Tensor  # [rows, columns], each token's place in the cache
    new: Tensor  # [2, the chunks' own tokens]: the row, and the column within the window


def pad(chunks: list[Chunk], device: torch.device) -> PaddedBatch:
    starts, ends = np.array([(chunk.start, chunk.end) for chunk in chunks]).T[:, :, None]
    window, columns = (ends - starts).max(), ends.max()
    offsets = np.arange(columns) - columns + ends  # [rows, columns], negative for padding
    # Padding repeats the row's own first token: a mask would not hide a NaN left by another row.
    positions = offsets.clip(min=0)
    tokens, slots = [], []
    for chunk, row in zip(chunks, positions, strict=True):
        tokens.append([chunk.tokens[position] for position in row[-window:]])
        blocks = np.array(chunk.blocks)
        slots.append(blocks[row // BLOCK_SIZE] * BLOCK_SIZE + row % BLOCK_SIZE)
    new = np.nonzero(offsets[:, -window:] >= starts)
    parts = (tokens, positions[:, -window:], offsets >= 0, slots, new)
    return PaddedBatch(*(torch.from_numpy(np.array(part, np.int64)).to(device) for part in parts))
