"""Keeps a transformers model's keys and values in the scheduler's blocks.

So prefixes are shared, beams fork and rows leave exactly as they do for a native model.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.models.transformers.padding import PaddedBatch

# The [heads, head_dim] of each layer's keys and then its values. Either may differ by layer.
Layout = list[torch.Size]


class BlockCache:
    def __init__(self, layout: Layout, blocks: int, device: torch.device, dtype: torch.dtype):
        self._stores = [
            torch.empty(blocks, BLOCK_SIZE, *shape, device=device, dtype=dtype) for shape in layout
        ]

    def copy(self, source: int, target: int) -> None:
        for store in self._stores:
            store[target] = store[source]

    def seen_by(self, batch: PaddedBatch) -> Cache:
        rows, columns = batch.new
        written = batch.slots[rows, columns - batch.token_ids.shape[1]]
        layers = zip(self._stores[::2], self._stores[1::2], strict=True)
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
