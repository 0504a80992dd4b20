"""Attention over the paged cache, for a flat batch of prompt chunks and single tokens alike.

A program takes a few consecutive tokens of one sequence, with all the query heads that share a
key head. It walks the keys in tiles that begin at fixed positions. A tile that is hidden from a
query scales its sums by exactly one and adds exact zeros, so a token has the same bits wherever in
a chunk it stands, and as a decode step.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.cache import (
    BATCH_ARGUMENTS,
    BLOCK,
    Attention,
    batch_arguments,
    sequence_of,
)
from tokenloom_model.backends.cuda.launch import INFINITY, dot, kernel, launch, span
from tokenloom_model.backends.ops import FlatBatch

_LEAST = 16  # The shortest side of a product on tensor cores.


@kernel(*BATCH_ARGUMENTS)
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    sequences: int,
    table_row: int,
    table_column: int,
    scale: float,
    query_stride: tl.constexpr,
    block_stride: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,  # Query heads for each key head.
    dim: tl.constexpr,
    window: tl.constexpr,
    length: tl.constexpr,  # Not None: every query sees this many positions, whatever its own.
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    dim_span: tl.constexpr,
) -> None:
    first, kv_head = tl.program_id(0), tl.program_id(1)
    sequence = sequence_of(first, starts, sequences)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1, sequence < sequences, 0)
    # There is a program for every token, so that the grid follows from their number alone.
    if (first >= end) | ((first - start) % (tile_rows // group) != 0):
        return
    count = tl.minimum(end - first, tile_rows // group)

    row, column = tl.arange(0, tile_rows)[:, None], tl.arange(0, dim_span)[None, :]
    token = (first + row // group).to(tl.int64)
    at = (kv_head * group + row % group) * dim + column
    inside = (row // group < count) & (column < dim)
    query = tl.load(queries + token * query_stride + at, inside, 0.0).to(cache.dtype.element_ty)

    oldest = 0
    if length is None:
        first_position = tl.load(positions + first)
        position = first_position + tl.minimum(row // group, count - 1)  # [tile_rows, 1]
        known = first_position + count
        if window is not None:
            oldest = tl.maximum(first_position - window + 1, 0) // tile_keys * tile_keys
    else:
        position = tl.full((tile_rows, 1), length - 1, tl.int32)
        known = length

    peak = tl.full((tile_rows,), -INFINITY, tl.float32)
    mass = tl.full((tile_rows,), 0, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + kv_head * group + tl.arange(0, tile_rows) % group)
        mass += 1
    total = tl.full((tile_rows, dim_span), 0, tl.float32)
    for tile_start in range(oldest, known, tile_keys):
        past = tile_start + tl.arange(0, tile_keys)
        block = tl.load(
            table + sequence * table_row + past // BLOCK * table_column, past < known, 0
        )
        slot = block.to(tl.int64) * block_stride + (kv_head * BLOCK + past % BLOCK) * dim
        keys_at = cache + slot[:, None] + column  # [tile_keys, dim_span]
        written = ((past < known) & (block >= 0))[:, None] & (column < dim)  # Nor freed.
        keys = tl.load(keys_at, written, 0.0)
        values = tl.load(keys_at + kv_heads * BLOCK * dim, written, 0.0)

        scores = dot(query, tl.trans(keys), tl.full((tile_rows, tile_keys), 0, tl.float32))
        seen = past[None, :] <= position
        if window is not None:
            seen &= past[None, :] > position - window
        scores = tl.where(seen, scores * scale, -INFINITY)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -INFINITY, 0.0, new_peak)
        weights, kept = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        mass = mass * kept + tl.sum(weights, 1)
        total = dot(weights.to(values.dtype), values, total * kept[:, None])
        peak = new_peak
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + token * (kv_heads * group * dim) + at, result, inside)


def attend(
    queries: Tensor, layer: Attention, batch: FlatBatch, length: int | None = None
) -> Tensor:
    """`queries` may be some columns of a wider tensor. Padding's rows come out undefined."""
    spec, cache = layer.spec, layer.cache
    group, dim_span = spec.heads // spec.kv_heads, max(span(spec.head_dim), _LEAST)
    tile_elements = 2048 if cache.dtype == torch.float32 else 8192
    tile_keys = min(max(tile_elements // dim_span, _LEAST), 64)
    out = cache.new_empty((len(queries), spec.heads * spec.head_dim))
    launch(
        _attend,
        (len(queries), spec.kv_heads),
        *(queries, cache, spec.sinks, out, *batch_arguments(batch, layer)),
        *(float(spec.scale), queries.stride(0), cache.stride(0), spec.kv_heads, group),
        *(spec.head_dim, None if length else spec.window, length),
        *(max(span(group), _LEAST), tile_keys, dim_span),
        stages=5,  # Half go to the block table, which leaves two tiles of keys in flight.
    )
    return out
