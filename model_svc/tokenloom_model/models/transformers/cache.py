"""Keeps a transformers model's keys and values in the scheduler's blocks.

So prefixes are shared, beams fork and rows leave exactly as they do for a native model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.scheduling.plan import Chunk

# The [heads, head_dim] of each layer's keys and then its values. Either may differ by layer.
Layout = list[torch.Size]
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


class BlockCache:
    def __init__(self, layout: Layout, blocks: int, device: torch.device, dtype: torch.dtype):
        self.stores = [
            torch.empty(blocks, BLOCK_SIZE, *shape, device=device, dtype=dtype) for shape in layout
        ]

    def copy(self, source: int, target: int) -> None:
        for store in self.stores:
            store[target] = store[source]

    def seen_by(self, batch: PaddedBatch) -> Cache:
        rows, columns = batch.new
        written = batch.slots[rows, columns - batch.token_ids.shape[1]]
        layers = zip(self.stores[::2], self.stores[1::2], strict=True)
        return Cache(layers=[_Layer(stores, batch, written) for stores in layers])


class _Layer(DynamicLayer):
    """What the model sees of one layer in one pass. A sliding window is left to its mask."""

    def __init__(self, stores: tuple[Tensor, Tensor], batch: PaddedBatch, written: Tensor):
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores = stores
        self._batch = batch
        self._written = written
        self._length = batch.slots.shape[1] - batch.token_ids.shape[1]

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self._stores
        self._length = self._batch.slots.shape[1]
        return self._exchange(keys, key_states), self._exchange(values, value_states)

    def _exchange(self, store: Tensor, states: Tensor) -> Tensor:
        """From [rows, heads, window, head_dim] to [rows, heads, columns, head_dim]."""
        rows, columns = self._batch.new
        store.flatten(0, 1)[self._written] = states[rows, :, columns].to(store.dtype)
        heads = torch.arange(store.shape[2], device=store.device)
        wanted = self._batch.slots[:, None] * len(heads) + heads[:, None]  # [rows, heads, columns]
        gathered = store.flatten(0, 2).index_select(0, wanted.flatten())
        return gathered.view(*wanted.shape, -1).to(states.dtype)
