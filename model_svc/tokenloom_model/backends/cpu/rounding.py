"""Rounds float layers to 4 to 6 bits, each once the model has shown what its inputs are like."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.cpu.coded import ROUNDED_CODINGS, CodedLinear
from tokenloom_model.backends.cpu.weights import Linear, Zeros


@dataclass
class _Waiting:
    source: Callable[[], Linear]
    bits: int
    table: Tensor | None


def bits_for(inputs: int, outputs: int) -> int:
    """A layer that narrows loses the most by rounding."""
    return 5 if outputs <= inputs - int(os.environ.get("NARROW", 0)) else 4


class Rounding:
    def __init__(self, kernels: Any, team: int, zeros: Zeros):
        self._kernels, self._team, self._zeros = kernels, team, zeros
        self.waiting: dict[CodedLinear, _Waiting] = {}

    def add(self, size: tuple[int, int, bool], source: Callable[[], Linear], bits: int, table: Tensor | None = None) -> CodedLinear:
        self.waiting[layer := CodedLinear(*size)] = _Waiting(source, bits, table)
        return layer

    @property
    def bytes_to_come(self) -> int:
        return sum(
            ROUNDED_CODINGS[each.bits].bytes_per_output(layer.inputs) * layer.rows
            for layer, each in self.waiting.items()
        )

    def mark_head(self, layer) -> None:
        if layer in self.waiting:
            self.waiting[layer].bits = int(os.environ.get("HEAD", 6))

    def rows_of(self, layer, ids: Tensor) -> Tensor:
        return self.waiting[layer].table[ids].float()

    def round_any(self) -> None:
        self.round(next(iter(self.waiting)))

    def round(self, layer: CodedLinear, x: Tensor | None = None) -> None:
        waiting = self.waiting.pop(layer)
        source, coding = waiting.source(), ROUNDED_CODINGS[waiting.bits]
        arrays = {
            "codes": self._zeros(*layer.codes_shape(coding), dtype=torch.int8),
            "spread": self._zeros(layer.depth),
        }
        if "bias" in source.arrays:
            arrays["bias"] = source.arrays["bias"]
        layer.fill(coding, arrays)
        sizes = None
        env = lambda k, d: float(os.environ.get(k, d))
        if x is not None and env("CAL", 1):
            norms = x.square().mean(1, keepdim=True).sqrt()
            x = x / (norms / norms.median()).clamp(min=1) ** env("CLIP", 0)
            mean = x.mean(0)
            sizes = (x.var(0) + env("MEAN", 1) * mean.square()).sqrt() ** env("POW", 1)
        self._kernels.tl_choose_spread(self._team, source.address, layer.address, None if sizes is None else sizes.data_ptr())
        self._kernels.tl_round_to_codes(self._team, source.address, layer.address)
        if sizes is not None and env("BIAS", 0):
            outs = []
            for each in (source, layer):
                st = each._struct
                keep = st.gated, st.outputs
                st.gated, st.outputs = 0, layer.rows
                outs.append(torch.empty(layer.rows))
                self._kernels.tl_linear(self._team, each.address, mean.data_ptr(), 1, 0, None, outs[-1].data_ptr())
                st.gated, st.outputs = keep
            arrays["bias"] = arrays.get("bias", 0) + outs[0] - outs[1]
            layer.fill(coding, arrays)
