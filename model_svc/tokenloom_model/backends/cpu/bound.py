"""Layers as the kernels take them. Each keeps alive the tensors that its struct points to."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.cpu import library
from tokenloom_model.backends.cpu.layers import Stack
from tokenloom_model.backends.cpu.weights import FORMS, LANES, Layer, Zeros
from tokenloom_model.backends.ops import AttentionSpec, ExpertsSpec, Lora
from tokenloom_model.backends.recurrent import DeltaSpec, StateSlot, StateSpec

SpecT = TypeVar("SpecT", bound=StateSpec)


def address_of(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class Attention:
    def __init__(self, spec: AttentionSpec, cache: Tensor):
        self._held = spec, cache
        self._struct = library.AttentionStruct(
            *(cache.data_ptr(), cache.stride(0), spec.group, spec.groups),
            *(spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.scale),
            *(cache.dtype == torch.float16, spec.borrows, address_of(spec.sinks), spec.causal),
        )
        self.outputs = spec.heads * spec.head_dim
        self.address = ctypes.addressof(self._struct)


class Recurrent(Generic[SpecT]):
    def __init__(self, spec: SpecT, slot: StateSlot):
        self.spec, self._cache = spec, slot.cache
        self._struct: ctypes.Structure = library.StateSlotStruct(
            slot.cache.data_ptr(),
            slot.cache.stride(0),
            *slot.cache.shape[1:],
            slot.first,
            spec.units,
        )
        if isinstance(spec, DeltaSpec):
            self._struct = library.DeltaNetStruct(
                *(self._struct, spec.key_heads, spec.key_dim, spec.value_dim, spec.taps),
                *(spec.activation, spec.tiled),
                *map(address_of, (spec.convolution, spec.rates, spec.time_bias)),
            )
        self.address = ctypes.addressof(self._struct)


class Sums(IntEnum):
    """`Sums` in lora.h."""

    UNGATED = 0
    GATED_HALVES = 1
    GATED_PANELS = 2


class Loras:
    """Their matrices stay in the type that they are stored in, and their ranks are not padded."""

    def __init__(self, each: Sequence[Sequence[Lora]], zeros: Zeros):
        width = max(map(len, each))
        self._table = (library.LoraStruct * (len(each) * width))()
        self._held: list[Tensor] = []
        for adapter, own in enumerate(each):
            for place, (first, down, up, scale) in enumerate(own):
                panels = functional.pad(up, (0, 0, 0, -len(up) % LANES)).view(-1, LANES, len(down))
                values = torch.cat([down.T.flatten(), panels.mT.flatten()])
                self._held.append(weights := zeros(len(values), dtype=values.dtype).copy_(values))
                self._table[adapter * width + place] = library.LoraStruct(
                    weights.data_ptr(), FORMS[weights.dtype], len(down), first, len(up), scale
                )
                inputs = down.shape[1]
        self._struct = library.LorasStruct(ctypes.addressof(self._table), width, inputs)
        self.address = ctypes.addressof(self._struct)


class Experts:
    def __init__(self, spec: ExpertsSpec, each: Sequence[tuple[Layer, Layer]]):
        self.spec, self.each = spec, each
        # `Expert` in experts.h.
        self._layers = [
            (*up.parts, down) if isinstance(up, Stack) else (up, None, down) for up, down in each
        ]

    @property
    def waits(self) -> bool:
        """Whether some of its layers are still to be rounded."""
        return any(layer and not layer.address for layers in self._layers for layer in layers)

    @cached_property
    def address(self) -> int:
        addresses = [layer.address if layer else 0 for layers in self._layers for layer in layers]
        self._table, spec = (ctypes.c_void_p * len(addresses))(*addresses), self.spec
        self._struct = library.ExpertsStruct(
            *(ctypes.addressof(self._table), len(self.each), spec.used, spec.activation),
            *(spec.normalised, address_of(spec.scales)),
        )
        return ctypes.addressof(self._struct)
