"""Attention over the paged cache, for a flat batch of prompt chunks and single tokens alike.

A program takes some consecutive tokens of one sequence, with all the query heads that share a key
head. Keys are cut into *splits* at fixed positions, and those into tiles. Each split is summed from
nothing, and the splits are merged in order: by the program itself or, when a step has too few
tokens to fill the GPU, by a second kernel. A tile or split that is hidden from a query scales its
sums by exactly one and adds exact zeros. So a token has the same bits wherever in a chunk it
stands, and as a decode step.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.cache import (
    BATCH_ARGUMENTS,
    BLOCK,
    Attention,
    batch_arguments,
    blocks_of,
)
from tokenloom_model.backends.cuda.launch import INFINITY, dot, kernel, launch, span, tiles
from tokenloom_model.backends.ops import AttentionSpec, FlatBatch
from tokenloom_model.cache.pool import BLOCK_SIZE

SPLIT = tl.constexpr(512)  # Keys.
FEW_TOKENS = 32  # A step of so many is split between programs, and a chunk takes the narrow tile.
_LEAST = 16  # The shortest side of a product on tensor cores.
_LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in powers of two.
_QUERY_BYTES = 32 << 10  # Of a tile. More would not fit in registers.
_ALL = 2**30


class AttentionTiles(NamedTuple):
    """The ways that may be used beside the narrow tile, which defines the answer."""

    wide: int  # The rows of the tile for longer chunks, or 0.
    splits: bool


def wide_tiles(spec: AttentionSpec, dtype: torch.dtype) -> list[int]:
    """The best first. The smaller uses the narrow tile's instructions on any GPU."""
    most = _QUERY_BYTES // (span(spec.head_dim) * dtype.itemsize)
    sizes = (32,) if dtype == torch.float32 else dict.fromkeys((min(most, 128), 32))
    return [rows for rows in sizes if _narrow(spec) < rows <= most]


def _narrow(spec: AttentionSpec) -> int:
    return max(span(spec.heads // spec.kv_heads), _LEAST)


@triton.jit
def _find_tile(
    tile: tl.tensor,
    starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.constexpr,  # Of a tile.
    fewest: tl.constexpr,  # Only chunks of so many tokens have tiles in this launch.
    most: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its sequence, or `sequences` if there are fewer tiles, and its place among that one's."""
    sequence, before, passed = 0, 0, 0
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        inside = index < sequences
        count = tl.load(starts + index + 1, inside, 0) - tl.load(starts + index, inside, 0)
        own = tl.where((count >= fewest) & (count <= most), (count + tokens - 1) // tokens, 0)
        ended = inside & (passed + tl.cumsum(own, 0) <= tile)
        sequence += tl.sum(ended.to(tl.int32))
        before += tl.sum(tl.where(ended, own, 0))
        passed += tl.sum(own)
    return sequence, tile - before


@triton.jit
def _no_keys(
    sinks: tl.tensor, heads: tl.tensor, rows: tl.constexpr, dim_span: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The largest score so far, the sum of the weights, and that of the weighted values."""
    peak, mass = tl.full((rows,), -INFINITY, tl.float32), tl.full((rows,), 0, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + heads) * _LOG2_E
        mass += 1
    return peak, mass, tl.full((rows, dim_span), 0, tl.float32)


@triton.jit
def _merged(
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    its_peak: tl.tensor,
    its_mass: tl.tensor,
    its_total: tl.tensor,
) -> tuple[tl.tensor, ...]:
    new_peak = tl.maximum(peak, its_peak)
    shift = tl.where(new_peak == -INFINITY, 0.0, new_peak)
    old, new = tl.exp2(peak - shift), tl.exp2(its_peak - shift)
    return new_peak, mass * old + its_mass * new, total * old[:, None] + its_total * new[:, None]


@triton.jit
def _row_sums(weights: tl.tensor) -> tl.tensor:
    """Of up to 128 numbers from 0 to 1. They are added as whole numbers of 2**-23, since the order
    of a sum across threads follows the tile.
    """
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 1.1920928955078125e-07


@kernel(*BATCH_ARGUMENTS, "splits")
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,  # Set: each split's sums go here, as [tokens, heads, splits, dim + 2].
    positions: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_starts: tl.tensor,
    sequences: int,
    table_row: int,
    table_column: int,
    splits: int,
    scale: float,
    query_stride: tl.constexpr,
    block_stride: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,  # Query heads for each key head.
    dim: tl.constexpr,
    window: tl.constexpr,
    length: tl.constexpr,  # Not None: every query sees this many positions, whatever its own.
    dim_span: tl.constexpr,
    causal: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_rows: tl.constexpr,
    fewest: tl.constexpr,
    most: tl.constexpr,
) -> None:
    # A chunk's last tiles have the most keys, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    sequence, tile = _find_tile(tile, starts, sequences, tile_rows // group, fewest, most)
    if sequence == sequences:
        return
    first = tl.load(starts + sequence) + tile * (tile_rows // group)
    count = tl.minimum(tl.load(starts + sequence + 1) - first, tile_rows // group)
    blocks = blocks_of(sequence, table, table_starts, table_row)

    row, column = tl.arange(0, tile_rows), tl.arange(0, dim_span)[None, :]
    token, head = (first + row // group).to(tl.int64), kv_head * group + row % group
    at, used = head[:, None] * dim + column, row // group < count
    inside = used[:, None] & (column < dim)
    query = tl.load(queries + token[:, None] * query_stride + at, inside, 0.0)
    query = query.to(cache.dtype.element_ty)

    oldest = 0
    if not causal:
        known = tl.load(positions + tl.load(starts + sequence + 1) - 1) + 1
        position = tl.full((tile_rows, 1), -1, tl.int32) + known
    elif length is None:
        first_position = tl.load(positions + first)
        position = first_position + tl.minimum(row // group, count - 1)[:, None]
        known = first_position + count
        if window is not None:
            oldest = tl.maximum(first_position - window + 1, 0) // tile_keys * tile_keys
    else:
        position = tl.full((tile_rows, 1), length - 1, tl.int32)
        known = length

    all_peak, all_mass, all_total = _no_keys(sinks, head, tile_rows, dim_span)
    first_split = oldest // SPLIT + tl.program_id(2)
    for split in range(first_split, (known + SPLIT - 1) // SPLIT, tl.num_programs(2)):
        peak, mass, total = _no_keys(None, head, tile_rows, dim_span)
        end = tl.minimum(known, split * SPLIT + SPLIT)
        for tile_start in range(tl.maximum(oldest, split * SPLIT), end, tile_keys):
            past = tile_start + tl.arange(0, tile_keys)
            block = tl.load(blocks + past // BLOCK * table_column, past < known, 0)
            slot = block.to(tl.int64) * block_stride + (kv_head * BLOCK + past % BLOCK) * dim
            keys_at = cache + slot[:, None] + column  # [tile_keys, dim_span]
            written = ((past < known) & (block >= 0))[:, None] & (column < dim)  # Nor freed.
            keys = tl.load(keys_at, written, 0.0)
            values = tl.load(keys_at + kv_heads * BLOCK * dim, written, 0.0)

            scores = dot(query, tl.trans(keys), tl.full((tile_rows, tile_keys), 0, tl.float32))
            seen = past[None, :] <= position
            if window is not None:
                seen &= past[None, :] > position - window
            scores = tl.where(seen, scores * (scale * _LOG2_E), -INFINITY)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == -INFINITY, 0.0, new_peak)
            weights, kept = tl.exp2(scores - shift[:, None]), tl.exp2(peak - shift)
            mass = mass * kept + _row_sums(weights)
            total = dot(weights.to(values.dtype), values, total * kept[:, None])
            peak = new_peak
        if parts is None:
            all_peak, all_mass, all_total = _merged(
                all_peak, all_mass, all_total, peak, mass, total
            )
        else:
            part = parts + ((token * kv_heads * group + head) * splits + split) * (dim + 2)
            tl.store(part[:, None] + column, total, inside)
            tl.store(part + dim, peak, used)
            tl.store(part + dim + 1, mass, used)
    if parts is None:
        result = (all_total / all_mass[:, None]).to(out.dtype.element_ty)
        tl.store(out + token[:, None] * (kv_heads * group * dim) + at, result, inside)


@kernel("positions", "splits")
def _merge(
    parts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    splits: int,
    heads: tl.constexpr,
    dim: tl.constexpr,
    window: tl.constexpr,
    length: tl.constexpr,
    dim_span: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) + tl.arange(0, 1)
    position = tl.load(positions + token) if length is None else length - 1
    oldest = 0 if window is None else tl.maximum(position - window + 1, 0)
    column = tl.arange(0, dim_span)[None, :]
    peak, mass, total = _no_keys(sinks, head, 1, dim_span)
    for split in tl.range(oldest // SPLIT, position // SPLIT + 1, loop_unroll_factor=4):
        part = parts + ((token * heads + head) * splits + split) * (dim + 2)
        its_total = tl.load(part[:, None] + column, column < dim, 0.0)
        its_peak, its_mass = tl.load(part + dim), tl.load(part + dim + 1)
        peak, mass, total = _merged(peak, mass, total, its_peak, its_mass, its_total)
    result = (total / mass[:, None]).to(out.dtype.element_ty)
    tl.store(out + (token * heads + head)[:, None] * dim + column, result, column < dim)


def attend(
    queries: Tensor,
    layer: Attention,
    batch: FlatBatch,
    ways: AttentionTiles,
    processors: int,
    length: int | None = None,
    few_tokens: int = FEW_TOKENS,
) -> Tensor:
    """`queries` may be some columns of a wider tensor. Padding's rows come out undefined."""
    spec, cache, tokens, sequences = layer.spec, layer.cache, len(queries), len(batch.starts) - 1
    group, dim_span = spec.heads // spec.kv_heads, max(span(spec.head_dim), _LEAST)
    tile_elements = 2048 if cache.dtype == torch.float32 else 8192
    tile_keys = min(max(tile_elements // dim_span, _LEAST), 64)
    shape = spec.head_dim, None if length else spec.window, length, dim_span
    out = cache.new_empty((tokens, spec.heads * spec.head_dim))
    splits, parts = tiles(length or _longest(batch, spec), SPLIT.value), None
    if ways.splits and spec.causal and tokens <= few_tokens and splits > 1:
        parts = out.new_empty((tokens, spec.heads, splits, spec.head_dim + 2), dtype=torch.float32)

    def run(rows: int, fewest: int = 1, most: int = _ALL) -> None:
        count = min(tokens, tokens // (rows // group) + min(sequences, tiles(tokens, fewest)))
        lanes = tiles(4 * processors, max(count, 1) * spec.kv_heads)
        launch(
            _attend,
            (count, spec.kv_heads, 1 if parts is None else min(lanes, splits)),
            *(queries, cache, spec.sinks, out, parts, *batch_arguments(batch, layer), splits),
            *(float(spec.scale), queries.stride(0), cache.stride(0), spec.kv_heads, group),
            *(*shape, spec.causal, tile_keys, rows, fewest, most),
            warps=8 if rows * dim_span > 8192 or rows > 64 else 4,
            stages=5,  # Half go to the block table, which leaves two tiles of keys in flight.
        )

    if parts is not None:
        run(_narrow(spec))
        arguments = parts, spec.sinks, out, batch.positions, splits, spec.heads, *shape
        launch(_merge, (tokens, spec.heads), *arguments, warps=1)
    elif ways.wide:
        run(_narrow(spec), most=FEW_TOKENS)
        if tokens > min(few_tokens, FEW_TOKENS):
            run(ways.wide, fewest=FEW_TOKENS + 1)
    else:
        run(_narrow(spec))
    return out


def _longest(batch: FlatBatch, spec: AttentionSpec) -> int:
    if batch.ragged:
        return batch.ragged.longest
    return tiles(batch.block_table.shape[1], spec.groups) * BLOCK_SIZE
