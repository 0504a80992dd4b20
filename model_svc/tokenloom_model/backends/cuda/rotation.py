"""The Hadamard transform of each 32 inputs, which spreads an outlier over all of them.

A rounded layer holds `rotate(weights / spread) / 4`, and is given `rotate(x * spread) / 8`.
Rotating twice multiplies by 32, so their product is the plain one.
"""

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.cuda.launch import kernel, launch, tiles

BLOCK = tl.constexpr(32)
WEIGHT_FACTOR = tl.constexpr(0.25)
_BLOCKS = tl.constexpr(16)  # Of a program.


def rotate(rows: Tensor) -> Tensor:
    """In plain torch, with the kernel's bits. The last block is filled up with zeros."""
    padded = functional.pad(rows, (0, -rows.shape[1] % BLOCK.value))
    blocks = torch.unflatten(padded, 1, (-1, BLOCK.value))
    for _ in range(5):
        even, odd = blocks[..., ::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], 2)
    return blocks.flatten(1)


@kernel()
def _rotate(
    x: tl.tensor,
    spread: tl.tensor,
    out: tl.tensor,
    inputs: tl.constexpr,
    x_width: tl.constexpr,
    out_width: tl.constexpr,
    back: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCKS * BLOCK
    at = first + tl.arange(0, _BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * x_width + at, at < x_width, 0.0).to(tl.float32)
    factors = tl.load(spread + at, at < inputs, 0.0) * (1 / (BLOCK * WEIGHT_FACTOR))
    if not back:
        values *= factors
    for _ in tl.static_range(5):
        even, odd = tl.split(tl.reshape(values, (_BLOCKS, BLOCK // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), (_BLOCKS, BLOCK))
    if back:
        values *= factors
    tl.store(out + row * out_width + at, values.to(out.dtype.element_ty), at < out_width)


def rotate_inputs(x: Tensor, spread: Tensor, dtype: torch.dtype) -> Tensor:
    padded = tiles(len(spread), BLOCK.value) * BLOCK.value
    return _launch(x, spread, x.new_empty((len(x), padded), dtype=dtype), back=False)


def restore_weights(rows: Tensor, spread: Tensor) -> Tensor:
    return _launch(rows, spread, rows.new_empty((len(rows), len(spread))), back=True)


def _launch(x: Tensor, spread: Tensor, out: Tensor, back: bool) -> Tensor:
    grid = len(x), tiles(len(spread), _BLOCKS.value * BLOCK.value)
    launch(_rotate, grid, x.contiguous(), spread, out, len(spread), x.shape[1], out.shape[1], back)
    return out
