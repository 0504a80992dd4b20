"""Rounds float layers to 4 to 6 bits, each once the model has shown what its inputs are like."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.cpu.coded import ROUNDED_CODINGS, CodedLinear
from tokenloom_model.backends.cpu.weights import Layer, Linear, Zeros
from tokenloom_model.backends.quantised import INT4_HEAD_BITS


@dataclass
class _Waiting:
    layer: CodedLinear
    source: Callable[[], Linear]
    bits: int
    table: Tensor | None  # Its weights, for `rows_of`. A copy has none.


class Rounding:
    def __init__(self, kernels: Any, team: int, zeros: Zeros):
        self._kernels, self._team, self._zeros = kernels, team, zeros
        self._waiting: dict[Layer, _Waiting] = {}

    @property
    def bytes_to_come(self) -> int:
        return sum(
            ROUNDED_CODINGS[each.bits].bytes_per_output(layer.inputs) * layer.rows
            for layer, each in self._waiting.items()
        )

    def add(
        self,
        size: tuple[int, int, bool],
        source: Callable[[], Linear],
        bits: int,
        table: Tensor | None = None,
    ) -> CodedLinear:
        """Returns a layer that is empty until it is rounded."""
        layer = CodedLinear(*size)
        self._waiting[layer] = _Waiting(layer, source, bits, table)
        return layer

    def mark_head(self, layer: Layer) -> None:
        if layer in self._waiting:
            self._waiting[layer].bits = INT4_HEAD_BITS

    def rows_of(self, layer: Layer, ids: Tensor) -> Tensor:
        """Embeds with a layer that still waits."""
        table = self._waiting[layer].table
        assert table is not None
        return table[ids].float()

    def round_unseen(self) -> None:
        """Rounds one of the layers that were given no inputs, if any is left.

        The copy of such a layer, an embedding, would never be used.
        """
        self._waiting = {key: each for key, each in self._waiting.items() if each.table is not None}
        if self._waiting:
            self.round(next(iter(self._waiting)), torch.empty(0))

    def round(self, layer: Layer, x: Tensor) -> None:
        waiting = self._waiting.pop(layer)
        source, coding = waiting.source(), ROUNDED_CODINGS[waiting.bits]
        arrays = {
            "codes": self._zeros(*waiting.layer.codes_shape(coding), dtype=torch.int8),
            "spread": self._zeros(layer.depth),
        }
        bias = {"bias": source.arrays["bias"]} if "bias" in source.arrays else {}
        waiting.layer.fill(coding, arrays | bias)
        self._kernels.tl_round_to_codes(
            self._team, source.address, layer.address, x.data_ptr(), len(x)
        )
