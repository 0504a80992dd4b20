"""Lays matrices out for the kernels, with no change to any value."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tokenloom_model.backends.cpu.coded import (
    BLOCK,
    BLOCK_CODINGS,
    STRIPE_BLOCKS,
    CodedLinear,
    Codes,
    Coding,
    Scaling,
)
from tokenloom_model.backends.cpu.weights import (
    PANEL,
    Layer,
    Linear,
    Zeros,
    bias_array,
    by_panel,
    empty_panels,
    row_addresses,
)
from tokenloom_model.backends.quantised import (
    BLOCK_TYPES,
    Blocks,
    Float8,
    Groups,
    Matrix,
    Quantised,
)


def kind_of(matrix: Matrix) -> Hashable:
    """Matrices of one kind can share a layer."""
    if isinstance(matrix, Blocks):
        return matrix.type
    if isinstance(matrix, Groups):
        order = None if matrix.order is None else tuple(matrix.order.tolist())
        return matrix.bits, matrix.size, matrix.zeros is None, order
    return Float8 if isinstance(matrix, Float8) else Tensor


def layer_size(parts: Sequence[Matrix], gated: bool) -> tuple[int, int, bool]:
    return parts[0].shape[1], sum(part.shape[0] for part in parts) // (2 if gated else 1), gated


class Packer:
    def __init__(self, kernels: Any, team: int, zeros: Zeros):
        self._kernels, self._team, self._zeros = kernels, team, zeros

    def floats(
        self, parts: Sequence[Tensor], bias: Tensor | None, gated: bool, dtype: torch.dtype
    ) -> Linear:
        size = layer_size(parts, gated)
        layer = Linear(*size, empty_panels(*size, bias, dtype, self._zeros))
        self._call("tl_pack", layer, [part.to(dtype) for part in parts])
        return layer

    def quantised(self, parts: Sequence[Quantised], bias: Tensor | None, gated: bool) -> Layer:
        """The parts are of one kind."""
        if isinstance(parts[0], Blocks):
            return self._blocks(cast(Sequence[Blocks], parts), bias, gated)
        if isinstance(parts[0], Groups):
            return self._groups(cast(Sequence[Groups], parts), bias, gated)
        return self._float8(cast(Sequence[Float8], parts), bias, gated)

    def _blocks(self, parts: Sequence[Blocks], bias: Tensor | None, gated: bool) -> Layer:
        name = parts[0].type
        layer = self._coded(parts, gated, BLOCK_CODINGS[name], bias_array(bias, gated))
        self._call("tl_pack_blocks", layer, BLOCK_TYPES.index(name), [part.data for part in parts])
        return layer

    def _groups(self, parts: Sequence[Groups], bias: Tensor | None, gated: bool) -> Layer:
        first, zeros = parts[0], [part.zeros for part in parts if part.zeros is not None]
        coding = Coding(
            Codes.EIGHT_BITS if first.bits == 8 else Codes.FROM_ZERO if zeros else Codes.FOUR_BITS,
            Scaling.FLOATS_AND_ZEROS if zeros else Scaling.FLOATS,
            math.gcd(first.size // BLOCK if first.size < first.shape[1] else 0, STRIPE_BLOCKS),
        )
        order = {} if first.order is None else {"order": first.order.contiguous()}
        layer = self._coded(parts, gated, coding, bias_array(bias, gated) | order)
        codes, scales = [part.codes for part in parts], [part.scales for part in parts]
        self._call("tl_pack_groups", layer, first.size, codes, scales, zeros or None)
        return layer

    def _float8(self, parts: Sequence[Float8], bias: Tensor | None, gated: bool) -> Layer:
        size, values = layer_size(parts, gated), [part.values for part in parts]
        scales = by_panel(torch.cat([part.scales for part in parts]).T, gated)
        arrays = empty_panels(*size, bias, values[0].dtype, self._zeros)
        arrays["scales"] = torch.unflatten(scales, 1, (-1, PANEL)).transpose(0, 1).contiguous()
        self._call("tl_pack", layer := Linear(*size, arrays), values)
        return layer

    def _coded(
        self, parts: Sequence[Matrix], gated: bool, coding: Coding, arrays: dict[str, Tensor]
    ) -> CodedLinear:
        layer = CodedLinear(*layer_size(parts, gated))
        codes = self._zeros(*layer.codes_shape(coding), dtype=torch.int8)
        layer.fill(coding, arrays | {"codes": codes})
        return layer

    def _call(self, kernel: str, layer: Layer, *arguments: int | list[Tensor] | None) -> None:
        """A list of matrices is passed as a table of their rows' addresses."""
        held = [
            [part.contiguous() for part in each] if isinstance(each, list) else each
            for each in arguments
        ]
        tables = [
            row_addresses(each, layer.gated) if isinstance(each, list) else each for each in held
        ]
        words = (each.data_ptr() if isinstance(each, Tensor) else each for each in tables)
        getattr(self._kernels, kernel)(self._team, layer.address, *words)
