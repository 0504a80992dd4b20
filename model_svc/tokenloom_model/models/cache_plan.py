"""Fits what a model's layers keep into blocks of one size."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from tokenloom_model.backends.ops import CacheShape, KvCache, Ops
from tokenloom_model.backends.recurrent import StateSlot
from tokenloom_model.cache.layout import CacheLayout
from tokenloom_model.layers.attention import Attention
from tokenloom_model.layers.recurrent import Recurrent

_LINE_FLOATS = 16


class CachePlan:
    def __init__(
        self,
        ops: Ops[Any, Any],
        attention: Sequence[Attention],
        recurrent: Sequence[Recurrent],
        rescale_after: int | None,
    ):
        self._ops, self._attention, self._recurrent = ops, attention, recurrent
        writers = [layer for layer in attention if not layer.source]
        widths = [layer.spec.kv_heads * layer.spec.head_dim for layer in writers]
        self.layout = CacheLayout.of([layer.cache for layer in writers], rescale_after, widths)
        self._slots = dict(zip(writers, self.layout.slots, strict=True))
        shapes = {
            CacheShape(slot.layer + 1, layer.spec.kv_heads, layer.spec.head_dim): None
            for layer, slot in self._slots.items()
        }
        self.shape = max(shapes, key=ops.block_bytes)

        if recurrent:
            floats = max(layer.spec.unit_floats for layer in recurrent)
            self._unit_floats = floats + -floats % _LINE_FLOATS
            # A block that is too small for a unit gets room for more layers than there are.
            layer_bytes = ops.block_bytes(replace(self.shape, layers=1))
            layers = max(self.shape.layers, -(-4 * self._unit_floats // layer_bytes))
            self.shape = replace(self.shape, layers=layers)
            self._units_per_block = layers * layer_bytes // (4 * self._unit_floats)
            units = sum(layer.spec.units for layer in recurrent)
            self.layout = replace(self.layout, state_blocks=-(-units // self._units_per_block))

    def new_cache(self, blocks: int) -> KvCache:
        store, groups = self._ops.new_cache(self.shape, blocks), len(self.layout.groups)
        bound: dict[Any, Any] = {}
        for layer in self._attention:
            slot = self._slots[layer.source or layer]
            spec = replace(layer.spec, group=slot.group, groups=groups)
            bound[layer] = self._ops.prepare_attention(spec, store, slot.layer)
        if self._recurrent:
            shape = self._units_per_block, self._unit_floats
            floats = store.flatten(1).view(torch.float32)[:, : shape[0] * shape[1]]
            units = torch.unflatten(floats, 1, shape)
            firsts = accumulate((each.spec.units for each in self._recurrent), initial=0)
            for each, first in zip(self._recurrent, firsts, strict=False):
                bound[each] = self._ops.prepare_state(each.spec, StateSlot(units, first))
        return KvCache(store, bound)
