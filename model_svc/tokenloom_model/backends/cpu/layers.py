"""Makes a model's linear layers in a precision, and the cheaper copies of them."""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from tokenloom_model.backends.cpu import memory
from tokenloom_model.backends.cpu.coded import ROUNDED_CODINGS, CodedLinear
from tokenloom_model.backends.cpu.packing import Packer, kind_of, layer_size
from tokenloom_model.backends.cpu.rounding import Rounding
from tokenloom_model.backends.cpu.weights import Layer, Linear, int8_arrays, smallest_type
from tokenloom_model.backends.quantised import Matrix, Quantised, dense, int4_bits

_RUNTIME_BYTES = 256 << 20  # A worker takes at least this besides its weights.
# The most that draft copies may add to the two, leaving some for int8's scales.
_DRAFT_SHARE = 0.29
_DRAFT_BITS = 4


class Stack(Layer):
    """A layer whose parts are stored in different ways. If it is gated, there are two."""

    def __init__(self, parts: list[Layer], gated: bool):
        outputs = parts[0].outputs if gated else sum(part.outputs for part in parts)
        super().__init__(parts[0].inputs, outputs, gated)
        self.parts = parts


class Layers:
    def __init__(self, kernels: Any, team: int, precision: str, rounds_inputs: bool, widens: bool):
        self._kernels, self._team = kernels, team
        self._precision, self._rounds_inputs = precision, rounds_inputs
        self.widens = widens  # Quantised matrices, to floats.
        self.zeros = memory.Arena().zeros
        self._lasting = Packer(kernels, team, self.zeros)
        self.scratch = memory.Reused()  # For floats on their way to being rounded.
        self._passing = Packer(kernels, team, self.scratch.zeros)
        self._made: weakref.WeakKeyDictionary[Layer, None] = weakref.WeakKeyDictionary()
        self.rounding = Rounding(kernels, team, self.zeros)

    @property
    def held_bytes(self) -> int:
        return sum(each.nbytes for layer in self._made for each in layer.arrays.values())

    def prepare(
        self, parts: Sequence[Matrix], bias: Tensor | None, gated: bool, precise: bool
    ) -> Layer:
        if self.widens:
            parts = list(map(dense, parts))
        runs = [list(run) for _, run in itertools.groupby(parts, kind_of)]
        if len(runs) == 1:
            return self._noted(self._of_one_kind(parts, bias, gated, precise))
        sizes = [layer_size(run, False)[1] for run in runs]
        biases = [None] * len(runs) if bias is None else torch.split(bias, sizes)
        pairs = zip(runs, biases, strict=True)
        return Stack(
            [self.prepare(run, its_bias, False, precise) for run, its_bias in pairs], gated
        )

    def unrounded(self, weight: Tensor) -> Layer:
        return self._lasting.floats([weight], None, False, torch.float32)

    def restore(self, inputs: int, outputs: int, gated: bool, arrays: dict[str, Tensor]) -> Layer:
        if "codes" in arrays:
            return self._noted(CodedLinear.restored(inputs, outputs, gated, arrays))
        return self._noted(Linear(inputs, outputs, gated, arrays, self._rounds_inputs))

    def add_int8_copy(self, layer: Linear) -> None:
        if not layer.copy_address:
            layer.extend(int8_arrays(layer, self.zeros))
            self._kernels.tl_quantise(self._team, layer.address, layer.copy_address)

    def add_drafts(self, room: float) -> int:
        """Gives the layers int8 copies, or else 4-bit ones that wait to be rounded, if either fit.

        Returns their bits, or 0.
        """
        floats = [each for each in self._made if isinstance(each, Linear) and each.holds_floats]
        if len(floats) < len(self._made):
            return 0
        bare = [layer for layer in floats if not (layer.copy_address or layer.only_embeds)]
        room = min(room, _DRAFT_SHARE * (self.held_bytes + _RUNTIME_BYTES))
        if sum(layer.inputs * layer.rows for layer in bare) <= room:
            for layer in bare:
                self.add_int8_copy(layer)
            return 8
        coding = ROUNDED_CODINGS[_DRAFT_BITS]
        if sum(coding.bytes_per_output(layer.inputs) * layer.rows for layer in bare) > room:
            return 0
        for layer in bare:
            size = layer.inputs, layer.outputs, layer.gated
            layer.draft = self.rounding.add(size, partial(cast, Linear, layer), _DRAFT_BITS)
        return _DRAFT_BITS

    def _noted(self, layer: Layer) -> Layer:
        self._made[layer] = None
        return layer

    def _of_one_kind(
        self, parts: Sequence[Matrix], bias: Tensor | None, gated: bool, precise: bool
    ) -> Layer:
        if not isinstance(parts[0], Tensor):
            return self._lasting.quantised(cast(Sequence[Quantised], parts), bias, gated)
        floats, size = cast(Sequence[Tensor], parts), layer_size(parts, gated)
        if self._precision == "int4" and not precise:
            source = partial(self._to_round, floats, bias, gated)
            return self.rounding.add(size, source, int4_bits(*size), floats[0])
        if self._precision == "int8" and not precise:
            self.add_int8_copy(layer := self._to_round(floats, bias, gated))
            del layer.arrays["panels"]
        else:
            dtype = torch.bfloat16 if self._precision == "bfloat16" else smallest_type(floats)
            layer = self._lasting.floats(floats, bias, gated, dtype)
        return Linear(*size, layer.arrays, self._rounds_inputs)

    def _to_round(self, parts: Sequence[Tensor], bias: Tensor | None, gated: bool) -> Linear:
        return self._passing.floats(parts, bias, gated, smallest_type(parts))
