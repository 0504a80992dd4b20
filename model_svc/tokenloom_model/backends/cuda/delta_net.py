"""The gated delta rule. A program holds one head's matrix and goes token by token, so a token has
the same bits in any chunk.

A unit of state is that matrix, and then the last tokens' queries, keys and values before their
convolution.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import kernel, launch, span
from tokenloom_model.backends.cuda.linear import activate
from tokenloom_model.backends.recurrent import DeltaSpec, StateSlot


@triton.jit
def _window(
    inputs: tl.tensor,  # At the segment's first token and the part's first channel.
    recent: tl.tensor,
    has_recent: tl.tensor,
    oldest: tl.tensor,  # Of the tokens, counted from the segment's first.
    count: tl.constexpr,
    channels: tl.constexpr,
    dim: tl.constexpr,
    taps: tl.constexpr,
    taps_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> tl.tensor:
    """A head's query, key or value for `count` tokens, as they were before the convolution."""
    tap, column = tl.arange(0, taps_span)[:, None], tl.arange(0, dim_span)[None, :]
    token, inside = oldest + tap, (tap < count) & (column < dim)
    own = tl.load(inputs + token.to(tl.int64) * channels + column, inside & (token >= 0), 0.0)
    old = tl.load(
        recent + (token + taps - 1) * dim + column, inside & (token < 0) & has_recent, 0.0
    )
    return tl.where(token >= 0, own, old)


@triton.jit
def _convolved(
    inputs: tl.tensor,
    recent: tl.tensor,
    has_recent: tl.tensor,
    weights: tl.tensor,
    token: tl.tensor,
    activation: tl.constexpr,
    channels: tl.constexpr,
    dim: tl.constexpr,
    taps: tl.constexpr,
    taps_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> tl.tensor:
    tap, column = tl.arange(0, taps_span)[:, None], tl.arange(0, dim_span)[None, :]
    weight = tl.load(weights + tap * channels + column, (tap < taps) & (column < dim), 0.0)
    oldest = token - taps + 1
    window = _window(
        inputs, recent, has_recent, oldest, taps, channels, dim, taps, taps_span, dim_span
    )
    return activate(tl.sum(window * weight, 0), activation)


@triton.jit
def _keep_recent(
    inputs: tl.tensor,
    recent: tl.tensor,
    has_recent: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    channels: tl.constexpr,
    dim: tl.constexpr,
    taps: tl.constexpr,
    taps_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> None:
    tap, column = tl.arange(0, taps_span)[:, None], tl.arange(0, dim_span)[None, :]
    oldest = tokens - taps + 1
    last = _window(
        inputs, recent, has_recent, oldest, taps - 1, channels, dim, taps, taps_span, dim_span
    )
    tl.debug_barrier()  # Every thread has read before any writes.
    tl.store(target + tap * dim + column, last, (tap < taps - 1) & (column < dim))


@kernel("table", "segments", "first_unit")
def _delta_net(
    qkv: tl.tensor,
    gates: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    time_bias: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    segments: int,
    first_unit: int,
    blocks: tl.constexpr,  # Of a state.
    block_stride: tl.constexpr,
    units_per_block: tl.constexpr,
    unit_floats: tl.constexpr,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    taps: tl.constexpr,
    activation: tl.constexpr,
    tiled: tl.constexpr,
    taps_span: tl.constexpr,
    key_span: tl.constexpr,
    value_span: tl.constexpr,
) -> None:
    channels: tl.constexpr = 2 * key_heads * key_dim + heads * value_dim
    head, unit = tl.program_id(1), first_unit + tl.program_id(1)
    key_head = head % key_heads if tiled else head // (heads // key_heads)
    q_at, k_at = key_head * key_dim, (key_heads + key_head) * key_dim
    v_at = 2 * key_heads * key_dim + head * value_dim
    q_kept = key_dim * value_dim
    k_kept = q_kept + (taps - 1) * key_dim
    v_kept = k_kept + (taps - 1) * key_dim
    row, column = tl.arange(0, key_span)[:, None], tl.arange(0, value_span)
    cell, inside = (
        row * value_dim + column[None, :],
        (row < key_dim) & (column < value_dim)[None, :],
    )

    # A segment that is not in place may read what an earlier one writes, so the first program
    # takes all of those in order.
    own = tl.program_id(0)
    for segment in range(own, tl.where(own == 0, segments, own + 1)):
        entry = table + segment * (2 + 3 * blocks)
        first, tokens = tl.load(entry).to(tl.int64), tl.load(entry + 1) - tl.load(entry)
        source_block = tl.load(entry + 2 + unit // units_per_block).to(tl.int64)
        target_block = tl.load(entry + 2 + blocks + unit // units_per_block).to(tl.int64)
        known, kept = tl.full((1, 1), 0, tl.int64) <= source_block, target_block >= 0
        is_mine = own == tl.where(kept & (source_block == target_block), segment, 0)
        if is_mine & (kept | (tokens > 0)):
            source = cache + source_block * block_stride + unit % units_per_block * unit_floats
            target = cache + target_block * block_stride + unit % units_per_block * unit_floats
            x, state = qkv + first * channels, tl.load(source + cell, inside & known, 0.0)
            for token in range(tokens):
                q = _convolved(
                    x + q_at, source + q_kept, known, convolution + q_at, token,
                    activation, channels, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                k = _convolved(
                    x + k_at, source + k_kept, known, convolution + k_at, token,
                    activation, channels, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                v = _convolved(
                    x + v_at, source + v_kept, known, convolution + v_at, token,
                    activation, channels, value_dim, taps, taps_span, value_span,
                )  # fmt: skip
                q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * key_dim)
                k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
                its_gates = gates + (first + token) * 2 * heads + head
                time = tl.load(its_gates + heads) + tl.load(time_bias + head)
                softplus = tl.where(time <= 20, tl.log(1 + tl.exp(tl.minimum(time, 20))), time)
                state *= tl.exp(tl.load(rates + head) * softplus)
                change = (v - tl.sum(state * k[:, None], 0)) / (1 + tl.exp(-tl.load(its_gates)))
                state += k[:, None] * change[None, :]
                at = ((first + token) * heads + head) * value_dim + column
                tl.store(out + at, tl.sum(state * q[:, None], 0), column < value_dim)
            if kept:
                _keep_recent(
                    x + q_at, source + q_kept, known, target + q_kept, tokens,
                    channels, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                _keep_recent(
                    x + k_at, source + k_kept, known, target + k_kept, tokens,
                    channels, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                _keep_recent(
                    x + v_at, source + v_kept, known, target + v_kept, tokens,
                    channels, value_dim, taps, taps_span, value_span,
                )  # fmt: skip
                tl.store(target + cell, state, inside)
            tl.debug_barrier()


def delta_net(
    qkv: Tensor, gates: Tensor, spec: DeltaSpec, slot: StateSlot, table: Tensor
) -> Tensor:
    """Padding is segments with no tokens and no blocks. Its rows come out undefined."""
    out, cache = qkv.new_empty((len(qkv), spec.value_heads * spec.value_dim)), slot.cache
    launch(
        _delta_net,
        (len(table), spec.value_heads),
        *(qkv, gates, spec.convolution, spec.rates, spec.time_bias, cache, out),
        *(
            table,
            len(table),
            slot.first,
            (table.shape[1] - 2) // 3,
            cache.stride(0),
            *cache.shape[1:],
        ),
        *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps),
        *(spec.activation.value, spec.tiled, *map(span, (spec.taps, spec.key_dim, spec.value_dim))),
        warps=8,
    )
    return out
