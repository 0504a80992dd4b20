"""Makes a model's linear layers, and notes their formats for the self-check."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_model.backends.cuda import linear
from tokenloom_model.backends.cuda.experts import stacked
from tokenloom_model.backends.cuda.linear import Linear, Packed
from tokenloom_model.backends.cuda.rounding import Rounding
from tokenloom_model.backends.cuda.tiling import format_of
from tokenloom_model.backends.quantised import Matrix, Quantised, first_rows

SAMPLE_ROWS = 48


class Layers:
    def __init__(self, device: torch.device, dtype: torch.dtype, rounds_to: str):
        self._device, self._dtype, self._rounds = device, dtype, bool(rounds_to)
        self.rounding = Rounding(rounds_to, device, dtype)
        self.samples: dict[str, Quantised] = {}  # A few rows of each quantised format.
        self.expert_formats: set[str] = set()
        self.saved_bytes = 0  # By quantised weights, against their size in `dtype`.

    def prepare(
        self, parts: Sequence[Matrix], bias: Tensor | None, gated: bool, precise: bool
    ) -> Linear:
        floats = [each for each in parts if isinstance(each, Tensor)]
        if self._rounds and len(floats) == len(parts) and not precise:
            return self.rounding.add(floats, bias, gated)
        layer = linear.pack(parts, bias, gated, self._device, self._dtype)
        for matrix, part in zip(parts, layer.parts, strict=False):  # Parts that are alike join.
            if not isinstance(matrix, Tensor):
                self._note(matrix, part)
        return layer

    def stack(self, experts: Sequence[Linear]) -> Linear:
        waiting = [each for each in experts if not each.parts]
        if len(waiting) == len(experts):
            return self.rounding.stack(experts)
        for layer in waiting:
            self.round(layer, None)
        self.expert_formats.add(format_of((stack := stacked(experts)).parts[0]))
        return stack

    def round(self, layer: Linear, x: Tensor | None) -> None:
        self._note(self.rounding.round(layer, x), part := layer.parts[0])
        if part.rows.dim() > 2:
            self.expert_formats.add(format_of(part))

    def _note(self, matrix: Quantised, part: Packed) -> None:
        values = part.rows.shape[:-1].numel() * part.inputs
        self.saved_bytes += values * self._dtype.itemsize - part.rows.nbytes
        known = self.samples.get(name := format_of(part))
        if not known or known.shape[0] < SAMPLE_ROWS:
            self.samples[name] = first_rows(matrix, SAMPLE_ROWS)
