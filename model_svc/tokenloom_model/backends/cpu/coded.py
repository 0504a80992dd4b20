"""A linear layer's weights in the layout of coded_panels.h. Exported models hold these arrays."""

import ctypes
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_model.backends.cpu.library import LinearStruct
from tokenloom_model.backends.cpu.weights import PANEL, Form, Layer, Layout, check_layouts

BLOCK = 32  # kBlockInputs
STRIPE_BLOCKS = 8  # kStripeBlocks


class Codes(IntEnum):
    FOUR_BITS = 0
    FIVE_BITS = 1
    SIX_BITS = 2
    EIGHT_BITS = 3
    NONLINEAR = 4
    FLOAT4 = 5
    FROM_ZERO = 6

    @property
    def bits(self) -> int:
        return (4, 5, 6, 8, 4, 4, 4)[self]


class Scaling(IntEnum):
    HALVES = 0
    HALVES_AND_MINIMA = 1
    NESTED = 2
    NESTED_AND_MINIMA = 3
    POWERS = 4
    FLOATS = 5
    FLOATS_AND_ZEROS = 6


class Coding(NamedTuple):
    codes: Codes
    scaling: Scaling
    blocks_per_scale: int = 1

    def bytes_per_output(self, inputs: int) -> int:
        """As `CodedPanels` counts them."""
        floats = STRIPE_BLOCKS // self.blocks_per_scale
        scales = STRIPE_BLOCKS * (2 if self.codes == Codes.SIX_BITS else 1)
        zeros = -(-floats // 4) * 4
        stripe = (16, 32, 2 + scales, 16, 8, 4 * floats, 4 * floats + zeros)[self.scaling]
        blocks = -(-inputs // BLOCK)
        return -(-blocks // STRIPE_BLOCKS) * stripe + blocks * BLOCK * self.codes.bits // 8


BLOCK_CODINGS = {
    "Q4_0": Coding(Codes.FOUR_BITS, Scaling.HALVES),
    "Q4_1": Coding(Codes.FROM_ZERO, Scaling.HALVES_AND_MINIMA),
    "Q5_0": Coding(Codes.FIVE_BITS, Scaling.HALVES),
    "Q5_1": Coding(Codes.FIVE_BITS, Scaling.HALVES_AND_MINIMA),
    "Q8_0": Coding(Codes.EIGHT_BITS, Scaling.HALVES),
    "Q4_K": Coding(Codes.FROM_ZERO, Scaling.NESTED_AND_MINIMA),
    "Q5_K": Coding(Codes.FIVE_BITS, Scaling.NESTED_AND_MINIMA),
    "Q6_K": Coding(Codes.SIX_BITS, Scaling.NESTED),
    "IQ4_NL": Coding(Codes.NONLINEAR, Scaling.HALVES),
    "IQ4_XS": Coding(Codes.NONLINEAR, Scaling.NESTED),
    "MXFP4": Coding(Codes.FLOAT4, Scaling.POWERS),
}
# Those that we round to, and so the only ones in an export. By their bits.
ROUNDED_CODINGS = {codes.bits: Coding(codes, Scaling.NESTED) for codes in list(Codes)[:3]}


class CodedLinear(Layer):
    """`arrays` has "codes", and perhaps a "bias", a "spread" or an "order". Empty until filled."""

    def __init__(self, inputs: int, outputs: int, gated: bool):
        super().__init__(inputs, outputs, gated)
        self._struct = LinearStruct()

    @classmethod
    def restored(
        cls, inputs: int, outputs: int, gated: bool, arrays: dict[str, Tensor]
    ) -> "CodedLinear":
        """Raises ValueError if the arrays are not those of a rounded layer of this size."""
        layer = cls(inputs, outputs, gated)
        codings = {layer.codes_shape(each): each for each in ROUNDED_CODINGS.values()}
        coding = codings.get(tuple(arrays["codes"].shape), ROUNDED_CODINGS[4])
        expected: dict[str, Layout] = {
            "codes": (layer.codes_shape(coding), torch.int8),
            "spread": ((layer.depth,), torch.float32),
        }
        check_layouts(layer, arrays, expected)
        layer.fill(coding, arrays)
        return layer

    def codes_shape(self, coding: Coding) -> tuple[int, ...]:
        return self.rows // PANEL, PANEL * coding.bytes_per_output(self.inputs)

    def fill(self, coding: Coding, arrays: dict[str, Tensor]) -> None:
        self.arrays = arrays
        at = {name: each.data_ptr() for name, each in arrays.items()}
        self._struct.__init__(  # type: ignore[misc]
            *(at["codes"], at.get("bias"), self.inputs, self.outputs, self.gated, Form.CODED),
            **coding._asdict(),
            spread=at.get("spread"),
            order=at.get("order"),
        )
        self.address = ctypes.addressof(self._struct)
