"""The linear layer, with its bias, activation, gate and residual fused into the store.

Each output is one chain of products along the inputs, in one program. The inputs are never split
between programs, so a tile's size decides which program takes a sum but not its order. Quantised
weights become floats a tile at a time, so they give the bits that they would if widened.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.activations import CLAMP_LIMIT, CLAMP_SLOPE, Activation
from tokenloom_model.backends.cuda import codings
from tokenloom_model.backends.cuda.codings import Coding, load_weights
from tokenloom_model.backends.cuda.launch import INTERPRETED, dot, kernel, launch, tiles
from tokenloom_model.backends.cuda.rotation import restore_weights, rotate_inputs
from tokenloom_model.backends.quantised import Groups, Matrix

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


class Packed(NamedTuple):
    """A matrix on the device."""

    rows: Tensor  # [columns, inputs], or with a coding [columns, its bytes]
    inputs: int
    coding: Coding | None = None
    order: Tensor | None = None  # As in `Groups`.
    spread: Tensor | None = None  # Set: it is rotated, as rotation.py says.

    def is_like(self, other: "Packed") -> bool:
        if self.order is None or other.order is None:
            return self.coding == other.coding and self.order is other.order
        return self.coding == other.coding and self.order.equal(other.order)


@dataclass(eq=False)
class Linear:
    # One, in which each gate's row is followed by its value's; or several that are stored unalike.
    parts: tuple[Packed, ...]
    bias: Tensor | None  # Always in the order of the first case.
    gated: bool
    dtype: torch.dtype  # Of the products' operands.

    @property
    def columns(self) -> int:
        return sum(part.rows.shape[-2] for part in self.parts)

    @property
    def outputs(self) -> int:
        return self.columns // 2 if self.gated else self.columns

    def each(self) -> list["Linear"]:
        """Its parts as bare layers."""
        return [Linear((part,), None, False, self.dtype) for part in self.parts]


def pack(
    matrices: Sequence[Matrix],
    bias: Tensor | None,
    gated: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> Linear:
    def packed(matrix: Matrix) -> Packed:
        if isinstance(matrix, Tensor):
            return Packed(matrix.to(device, dtype), matrix.shape[1])
        rows, coding = codings.pack(matrix, device)
        order = matrix.order if isinstance(matrix, Groups) else None
        return Packed(rows, matrix.shape[1], coding, None if order is None else order.to(device))

    parts = list(map(packed, matrices))
    if all(map(parts[0].is_like, parts)):
        parts = [parts[0]._replace(rows=in_order(torch.cat([part.rows for part in parts]), gated))]
    else:
        parts = [part._replace(rows=part.rows.clone().contiguous()) for part in parts]
    return Linear(tuple(parts), pack_bias(bias, gated, device), gated, dtype)


def pack_bias(bias: Tensor | None, gated: bool, device: torch.device) -> Tensor | None:
    return None if bias is None else in_order(bias.to(device, torch.float32, copy=True), gated)


def in_order(columns: Tensor, gated: bool, dim: int = 0) -> Tensor:
    """From all the gates and then all the values, to each gate followed by its value."""
    if gated:
        columns = torch.stack(columns.chunk(2, dim), dim + 1).flatten(dim, dim + 1)
    return columns.contiguous()


def widened(layer: Linear) -> Linear:
    """The same layer with one part, of floats."""
    ids = partial(torch.arange, dtype=torch.int32, device=layer.parts[0].rows.device)
    rows = torch.cat([embed(each, ids(each.columns)) for each in layer.each()])
    rows = in_order(rows, layer.gated) if len(layer.parts) > 1 else rows
    return replace(layer, parts=(Packed(rows.to(layer.dtype), rows.shape[1]),))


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
    order: tl.tensor,  # Set: each of the weight's inputs is this one of x's.
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,  # [size, 1]
    row: tl.tensor,  # The same, of the result.
    has_row: tl.tensor,
    coding: tl.constexpr,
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
        x_at = x + x_row.to(tl.int64) * inputs
        if coding is None:
            weight_at = weight + column.to(tl.int64) * inputs + along[:, None]  # [depth, size]
        else:  # Columns past the end repeat the last.
            own = tl.minimum(tl.program_id(1) * size + tl.arange(0, size), columns - 1)
            weight_at = weight + own[:, None].to(tl.int64) * coding.row_bytes
        total = tl.full((size, size), 0, tl.float32)
        for done in range(0, inputs, depth):
            left = along < inputs - done
            taken = done + along if order is None else tl.load(order + done + along, left, 0)
            a = tl.load(x_at + taken[None, :], has_row & left[None, :], 0.0)
            if coding is None:
                b = tl.load(weight_at + done, (column < columns) & left[:, None], 0.0)
            else:
                b = tl.trans(load_weights(weight_at, done, coding, size, depth).to(a.dtype))
            total = dot(a, b, total)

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
    coding: tl.constexpr,
    inputs: tl.constexpr,
    columns: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * size + tl.arange(0, size))[:, None]
    linear_tile(
        x, weight, None, bias, residual, out, row, row, row < rows,
        coding, inputs, columns, activation, gated, size, depth,
    )  # fmt: skip


def depth_for(dtype: torch.dtype, size: int) -> int:
    """How many inputs a tile takes at a time. A large one has registers for fewer.

    A GPU's chain of products is the same at any depth. The interpreter's is rounded at each step.
    """
    if dtype == torch.float32:
        return 32
    return codings.DEPTH if size < 64 or INTERPRETED else 64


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
    """Takes a layer of one part. With no tile the product is cuBLAS's, whose order of summing
    follows the batch.
    """
    (part,), x = layer.parts, operand(x, layer)
    if not tile:
        return from_product(_product(x, part.rows), layer, activation, residual)
    x = x if part.order is None else x.index_select(1, part.order)
    return _launch(x, part, layer, activation, residual, tile)


def operand(x: Tensor, layer: Linear) -> Tensor:
    spread = layer.parts[0].spread
    return x.to(layer.dtype) if spread is None else rotate_inputs(x, spread, layer.dtype)


def finish(
    products: list[Tensor], layer: Linear, activation: Activation, residual: Tensor | None
) -> Tensor:
    """The rest of a layer of several parts, after each one's product."""
    joined = in_order(torch.cat(products, 1), layer.gated, 1)
    adds = layer.bias is not None or residual is not None
    if not (adds or layer.gated or activation != Activation.IDENTITY):
        return joined
    return from_product(joined, layer, activation, residual)


def from_product(
    product: Tensor, layer: Linear, activation: Activation, residual: Tensor | None
) -> Tensor:
    """The layer's bias, activation, gate and residual."""
    return _launch(product, None, layer, activation, residual)


def _launch(
    x: Tensor,
    part: Packed | None,
    layer: Linear,
    activation: Activation,
    residual: Tensor | None,
    tile: Tile = Tile(32, 4, 1),  # noqa: B008 (a tuple)
) -> Tensor:
    narrow = activation != Activation.IDENTITY and residual is None
    out = x.new_empty((len(x), layer.outputs), dtype=layer.dtype if narrow else torch.float32)
    rows, inputs, coding = part[:3] if part else (None, 0, None)
    launch(
        _linear,
        (tiles(len(x), tile.size), tiles(layer.columns, tile.size)),
        *(x, rows, layer.bias, residual, out, len(x), coding, inputs, layer.columns),
        *(activation.value, layer.gated, tile.size, depth_for(layer.dtype, tile.size)),
        warps=tile.warps,
        stages=tile.stages,
    )
    return out


@kernel("ids")
def _embed(
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    coding: tl.constexpr,
    width: tl.constexpr,
    size: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * size
    column = first + tl.arange(0, size)[None, :]
    token = tl.load(ids + row).to(tl.int64) + tl.full((1, 1), 0, tl.int64)
    if coding is None:
        values = tl.load(table + token * width + column, column < width)
    else:
        values = load_weights(table + token * coding.row_bytes, first, coding, 1, size)
    tl.store(out + row * width + column, values.to(tl.float32), column < width)


def embed(table: Linear, ids: Tensor) -> Tensor:
    ((rows, width, coding, order, spread),) = table.parts
    size = codings.DEPTH if coding else 1024
    out = ids.new_empty((len(ids), width), dtype=torch.float32)
    launch(_embed, (len(ids), tiles(width, size)), rows, ids, out, coding, width, size)
    if spread is not None:
        return restore_weights(out, spread)
    return out if order is None else torch.empty_like(out).index_copy_(1, order.long(), out)
