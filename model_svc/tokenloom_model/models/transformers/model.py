"""A transformers model, run on padded batches over the block cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.models.transformers.cache import BlockCache, Layout, pad
from tokenloom_model.scheduling.plan import Chunk


class FallbackModel:
    def __init__(self, module: Any, device: torch.device, dtype: torch.dtype):
        self.dtype = dtype
        self._module = module
        self._device = device
        self._parameters = inspect.signature(module.forward).parameters
        self._layout = self._observe_layout()

    @property
    def block_bytes(self) -> int:
        return sum(shape.numel() for shape in self._layout) * BLOCK_SIZE * self.dtype.itemsize

    def new_cache(self, blocks: int) -> BlockCache:
        return BlockCache(self._layout, blocks, self._device, self.dtype)

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk], cache: BlockCache, last: int) -> Tensor:
        """Computes the chunks in one pass and returns [chunks, last, vocab]."""
        batch = pad(chunks, self._device)
        optional = {"position_ids": batch.positions, "logits_to_keep": last}
        logits: Tensor = self._module(
            input_ids=batch.token_ids,
            attention_mask=batch.mask,
            cache=cache.seen_by(batch),
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._parameters},
        ).logits
        return logits[:, -last:]

    @torch.inference_mode()
    def logits_alone(self, tokens: list[int], **options: Any) -> Tensor:
        """[tokens, vocab], as transformers makes them with nothing of ours involved."""
        ids = torch.tensor([tokens], device=self._device)
        output = self._module(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        logits: Tensor = output.logits[0]
        return logits

    def _observe_layout(self) -> Layout:
        """Configs spell their head counts in too many ways to read them there."""
        cache: Any = DynamicCache()
        self.logits_alone([0], cache=cache, use_cache=True)
        nothing = torch.empty(1, 0, 1, 0)
        return [
            (nothing if states is None else states)[0, :, 0].shape
            for layer in cache.layers
            for states in (layer.keys, layer.values)
        ]
