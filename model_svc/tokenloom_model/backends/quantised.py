"""Matrices that a file holds in fewer bits than a float's. All are [outputs, inputs].

The CPU's and the GPU's kernels run them as they are. The reference asks for them `dense`.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

# The GGUF types that have kernels, in the order of `BlockType` in cpu/src/coded_packing.h.
BLOCK_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
GROUP_UNIT = 32  # A group of `Groups` is a multiple of this many inputs.
FLOAT8_GROUP = 128
INT4_HEAD_BITS = 6


@dataclass(frozen=True)
class Blocks:
    """Rows of one of `BLOCK_TYPES`, byte for byte as in a GGUF file."""

    type: str
    data: Tensor  # uint8 [outputs, bytes of a row]
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.inputs

    def dense(self) -> Tensor:
        import gguf

        values = gguf.dequantize(self.data.numpy(), gguf.GGMLQuantizationType[self.type])
        return torch.from_numpy(values)


@dataclass(frozen=True)
class Groups:
    """A weight is `scale * (code - zero)`, with a scale and a zero for each `size` columns."""

    bits: int  # 4 or 8. Narrower codes fit the next of those. A GPU also takes 5 and 6.
    size: int  # A multiple of GROUP_UNIT. The last group may be shorter.
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]. A GPU also takes float16.
    zeros: Tensor | None = None  # uint8 [outputs, groups]. None: 2 ** (bits - 1).
    order: Tensor | None = None  # int32 [inputs]: each column's input, if they were reordered.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1]

    def dense(self) -> Tensor:
        group = torch.arange(self.shape[1]) // self.size
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros[:, group]
        values = self.scales[:, group] * (self.codes.float() - zeros)
        return values if self.order is None else values[:, self.order.argsort()]


@dataclass(frozen=True)
class Float8:
    """A weight is `scale * value`, with a scale for each FLOAT8_GROUP inputs."""

    values: Tensor  # float8_e4m3fn [outputs, inputs], with no NaN
    scales: Tensor  # float32 [outputs, groups]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    def dense(self) -> Tensor:
        return self.scales[:, torch.arange(self.shape[1]) // FLOAT8_GROUP] * self.values.float()


Quantised = Blocks | Groups | Float8
Matrix = Tensor | Quantised


def int4_bits(inputs: int, outputs: int, gated: bool) -> int:
    """The layers that write to the residual stream lose the most by rounding. None widens."""
    return 5 if outputs <= inputs and not gated else 4


def first_rows(matrix: Quantised, count: int) -> Quantised:
    """A copy on the host, which keeps no file open."""
    fields = {name: each for name, each in vars(matrix).items() if isinstance(each, Tensor)}
    rows = {
        name: (each if name == "order" else each[:count]).to("cpu", copy=True)
        for name, each in fields.items()
    }
    return replace(matrix, **rows)  # type: ignore[arg-type]


def dense(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dense()
