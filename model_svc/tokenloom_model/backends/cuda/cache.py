"""The paged KV cache: writing to it, and copying its blocks.

A batch may be padded here: `starts` repeats its last value, and tokens from there on belong to no
sequence and touch no block. Its block table may have any strides, or be ragged.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import kernel, launch, span, tiles
from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch
from tokenloom_model.cache.pool import BLOCK_SIZE

BLOCK = tl.constexpr(BLOCK_SIZE)
BATCH_ARGUMENTS = (
    *("positions", "starts", "table", "table_starts"),
    *("sequences", "table_row", "table_column"),
)


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    cache: Tensor  # [blocks, the keys' heads and then the values', BLOCK_SIZE, head_dim]


def block_shape(shape: CacheShape) -> tuple[int, ...]:
    return shape.layers, 2 * shape.kv_heads, BLOCK_SIZE, shape.head_dim


def batch_arguments(batch: FlatBatch, layer: Attention) -> tuple[Tensor | int | None, ...]:
    table = batch.block_table[..., layer.spec.group :: layer.spec.groups]
    return (
        *(batch.positions, batch.starts, table, batch.ragged.starts if batch.ragged else None),
        *(len(batch.starts) - 1, table.stride(0), table.stride(-1)),
    )


@triton.jit
def blocks_of(
    sequence: tl.tensor, table: tl.tensor, table_starts: tl.tensor, table_row: tl.tensor
) -> tl.tensor:
    first = sequence * table_row if table_starts is None else tl.load(table_starts + sequence)
    return table + first


@triton.jit
def sequence_of(token: tl.tensor, starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """Counts the sequences that end at or before the token. For padding that is all of them."""
    ended = tl.full((256,), 0, tl.int32)
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        ended += (tl.load(starts + 1 + index, index < sequences, token + 1) <= token).to(tl.int32)
    return tl.sum(ended)


@kernel(*BATCH_ARGUMENTS)
def _write(
    kv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    table_starts: tl.tensor,
    sequences: int,
    table_row: int,
    table_column: int,
    kv_stride: tl.constexpr,
    block_stride: tl.constexpr,
    heads: tl.constexpr,
    dim: tl.constexpr,
    heads_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head, column = tl.arange(0, heads_span)[:, None], tl.arange(0, dim_span)[None, :]
    inside = (head < heads) & (column < dim)
    values = tl.load(kv + token.to(tl.int64) * kv_stride + head * dim + column, inside)
    position = tl.load(positions + token)
    sequence = sequence_of(token, starts, sequences)
    if sequence < sequences:
        blocks = blocks_of(sequence, table, table_starts, table_row)
        block = tl.load(blocks + position // BLOCK * table_column)
        at = block.to(tl.int64) * block_stride + (head * BLOCK + position % BLOCK) * dim + column
        tl.store(cache + at, values.to(cache.dtype.element_ty), inside)


def write(kv: Tensor, layer: Attention, batch: FlatBatch) -> None:
    """`kv` may be some columns of a wider tensor."""
    heads, dim = 2 * layer.spec.kv_heads, layer.spec.head_dim
    launch(
        _write,
        (len(kv),),
        *(kv, layer.cache, *batch_arguments(batch, layer)),
        *(kv.stride(0), layer.cache.stride(0), heads, dim, span(heads), span(dim)),
    )


@kernel("count", "pairs")
def _copy_blocks(
    cache: tl.tensor, count: tl.tensor, pairs: tl.tensor, elements: tl.constexpr, size: tl.constexpr
) -> None:
    """A program takes one slice of every block in turn, since a source may be a later target."""
    at = tl.program_id(0) * size + tl.arange(0, size)
    for index in range(tl.load(count)):
        source = tl.load(pairs + 2 * index).to(tl.int64)
        target = tl.load(pairs + 2 * index + 1).to(tl.int64)
        values = tl.load(cache + source * elements + at, at < elements)
        tl.store(cache + target * elements + at, values, at < elements)
        tl.debug_barrier()


def copy_blocks(cache: Tensor, count: Tensor, pairs: Tensor) -> None:
    """Carries out, in order, the first `count[0]` of the [source, target] pairs."""
    elements, size = cache.stride(0), 4096
    launch(_copy_blocks, (tiles(elements, size),), cache, count, pairs, elements, size)
