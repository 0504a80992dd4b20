"""The linear layer, with its bias, activation, gate and residual fused into the store.

Each output is one chain of products along the inputs, in one program. The inputs are never split
between programs, so a tile's size decides which program takes a sum but not its order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.activations import CLAMP_LIMIT, CLAMP_SLOPE, Activation
from tokenloom_model.backends.cuda.launch import dot, kernel, launch, tiles

_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_GELU = tl.constexpr(Activation.GELU.value)
_SILU = tl.constexpr(Activation.SILU.value)
_RELU = tl.constexpr(Activation.RELU.value)
_SIGMOID = tl.constexpr(Activation.SIGMOID.value)
_CLAMPED_SILU = tl.constexpr(Activation.CLAMPED_SILU.value)
_SLOPE, _LIMIT = tl.constexpr(CLAMP_SLOPE), tl.constexpr(CLAMP_LIMIT)


class Tile(NamedTuple):
    size: int  # Rows, and as many columns.
    warps: int
    stages: int  # How many steps along the inputs are being loaded at once.


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [columns, inputs]. If gated, each gate's row is followed by its value's.
    bias: Tensor | None
    gated: bool

    @property
    def outputs(self) -> int:
        return len(self.weight) // 2 if self.gated else len(self.weight)


def pack(
    parts: Sequence[Tensor],
    bias: Tensor | None,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> Linear:
    def placed(rows: Tensor, dtype: torch.dtype) -> Tensor:
        if gated:
            rows = torch.stack(rows.chunk(2), dim=1).flatten(0, 1)
        return torch.empty(rows.shape, dtype=dtype, device=device).copy_(rows)

    weight = torch.cat([part.to(device, dtype) for part in parts])
    return Linear(
        placed(weight, dtype), None if bias is None else placed(bias, torch.float32), gated
    )


@triton.jit
def activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == _GELU_TANH:
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif activation == _GELU:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == _SILU:
        x = x / (1 + tl.exp(-x))
    elif activation == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == _SIGMOID:
        x = 1 / (1 + tl.exp(-x))
    elif activation == _CLAMPED_SILU:
        x = tl.where(x > _LIMIT, _LIMIT, x)
        x = x / (1 + tl.exp(-x * _SLOPE))
    return x


@triton.jit
def linear_tile(
    x: tl.tensor,
    weight: tl.tensor,  # None: x is already the product.
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,  # [size, 1]
    row: tl.tensor,  # The same, of the result.
    has_row: tl.tensor,
    inputs: tl.constexpr,
    columns: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Its columns are those of the program's second index."""
    column = (tl.program_id(1) * size + tl.arange(0, size))[None, :]
    if weight is None:
        inside = has_row & (column < columns)
        total = tl.load(x + x_row.to(tl.int64) * columns + column, inside, 0.0).to(tl.float32)
    else:
        along = tl.arange(0, depth)
        x_at = x + x_row.to(tl.int64) * inputs + along[None, :]  # [size, depth]
        weight_at = weight + column.to(tl.int64) * inputs + along[:, None]  # [depth, size]
        total = tl.full((size, size), 0, tl.float32)
        for done in range(0, inputs, depth):
            left = along < inputs - done
            total = dot(
                tl.load(x_at + done, has_row & left[None, :], 0.0),
                tl.load(weight_at + done, (column < columns) & left[:, None], 0.0),
                total,
            )

    if bias is not None:
        total += tl.load(bias + column, column < columns, 0.0)
    if gated:
        gate, value = tl.split(tl.reshape(total, (size, size // 2, 2)))
        if activation == _CLAMPED_SILU:
            value = tl.where(value > _LIMIT, _LIMIT, tl.where(value < -_LIMIT, -_LIMIT, value)) + 1
        result = activate(gate, activation) * value
        output = (tl.program_id(1) * (size // 2) + tl.arange(0, size // 2))[None, :]
        outputs = columns // 2
    else:
        result = activate(total, activation)
        output = column
        outputs = columns
    at, wanted = row.to(tl.int64) * outputs + output, has_row & (output < outputs)
    if residual is not None:
        result += tl.load(residual + at, wanted, 0.0)
    tl.store(out + at, result.to(out.dtype.element_ty), wanted)


@kernel("rows")
def _linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    rows: int,
    inputs: tl.constexpr,
    columns: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * size + tl.arange(0, size))[:, None]
    linear_tile(
        x, weight, bias, residual, out, row, row, row < rows,
        inputs, columns, activation, gated, size, depth,
    )  # fmt: skip


def depth_for(dtype: torch.dtype) -> int:
    """How many inputs a tile takes at a time."""
    return 32 if dtype == torch.float32 else 128


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """In float32. A plain product of 16-bit operands would round logits to as few as 8 bits."""
    if x.device.type == "cpu":  # Torch has no mixed product there.
        x, weight = x.float(), weight.float()
    if x.dtype == torch.float32:
        return x @ weight.T
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def linear(
    x: Tensor, layer: Linear, activation: Activation, residual: Tensor | None, tile: Tile | None
) -> Tensor:
    """With no tile the product is cuBLAS's, whose order of summing follows the batch."""
    dtype = layer.weight.dtype
    narrow = activation != Activation.IDENTITY and residual is None
    out = x.new_empty((len(x), layer.outputs), dtype=dtype if narrow else torch.float32)
    x = x.to(dtype)
    operands = (x, layer.weight) if tile else (_product(x, layer.weight), None)
    size, warps, stages = tile or Tile(32, 4, 1)
    columns, inputs = layer.weight.shape
    launch(
        _linear,
        (tiles(len(x), size), tiles(columns, size)),
        *(*operands, layer.bias, residual, out, len(x), inputs, columns),
        *(activation.value, layer.gated, size, depth_for(dtype)),
        warps=warps,
        stages=stages,
    )
    return out


@kernel("ids")
def _embed(
    table: tl.tensor, ids: tl.tensor, out: tl.tensor, width: tl.constexpr, size: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * size + tl.arange(0, size)
    values = tl.load(table + tl.load(ids + row).to(tl.int64) * width + column, column < width)
    tl.store(out + row * width + column, values.to(tl.float32), column < width)


def embed(table: Linear, ids: Tensor) -> Tensor:
    width, size = table.weight.shape[1], 1024
    out = ids.new_empty((len(ids), width), dtype=torch.float32)
    launch(_embed, (len(ids), tiles(width, size)), table.weight, ids, out, width, size)
    return out
