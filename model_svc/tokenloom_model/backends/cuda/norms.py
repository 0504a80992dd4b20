"""Norms and rotary embedding. One program takes a token, so its neighbours cannot show."""

import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import kernel, launch, span


def _warps(elements: int) -> int:
    return min(max(elements // 256, 1), 16)


@kernel()
def _norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # None: an RMS norm.
    out: tl.tensor,
    eps: float,
    stride: tl.constexpr,
    parts: tl.constexpr,  # How many leading vectors of each row are normalised.
    width: tl.constexpr,
    parts_span: tl.constexpr,
    width_span: tl.constexpr,
) -> None:
    part, column = tl.arange(0, parts_span)[:, None], tl.arange(0, width_span)[None, :]
    at, inside = part * width + column, (part < parts) & (column < width)
    row = tl.program_id(0).to(tl.int64) * stride
    values = tl.load(x + row + at, inside, 0.0).to(tl.float32)
    scale = tl.load(weight + at, inside, 0.0)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / width, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps) * scale
    if bias is not None:
        values += tl.load(bias + at, inside, 0.0)
    tl.store(out + row + at, values.to(out.dtype.element_ty), inside)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor) -> Tensor:
    """A weight of several rows normalises that many leading parts of each row of `x`."""
    parts, width = weight.view(-1, weight.shape[-1]).shape
    launch(
        _norm,
        (len(x),),
        *(x, weight, bias, out, float(eps)),
        *(x.shape[1], parts, width, span(parts), span(width)),
        warps=_warps(span(parts) * span(width)),
    )
    return out


@kernel("positions")
def _rotary(
    qkv: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    stride: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    pairs: tl.constexpr,
    gap: tl.constexpr,
    heads_span: tl.constexpr,
    pairs_span: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, heads_span)[:, None], tl.arange(0, pairs_span)[None, :]
    angles = table + tl.load(positions + token).to(tl.int64) * (2 * pairs) + pair
    cos, sin = tl.load(angles, pair < pairs, 0.0), tl.load(angles + pairs, pair < pairs, 0.0)
    at, inside = qkv + token * stride + head * dim + pair, (head < heads) & (pair < pairs)
    a, b = tl.load(at, inside, 0.0), tl.load(at + gap, inside, 0.0)
    tl.debug_barrier()  # Every thread has read before any writes.
    tl.store(at, a * cos - b * sin, inside)
    tl.store(at + gap, b * cos + a * sin, inside)


def rotary(qkv: Tensor, heads: int, dim: int, positions: Tensor, table: Tensor, gap: int) -> None:
    pairs = table.shape[1] // 2
    launch(
        _rotary,
        (len(qkv),),
        *(qkv, positions, table),
        *(qkv.shape[1], heads, dim, pairs, gap or pairs, span(heads), span(pairs)),
        warps=_warps(span(heads) * span(pairs)),
    )
