"""The gated delta rule. A program holds one head's matrix and goes token by token, so a token has
the same bits in any chunk.

A unit of state is that matrix, and then the last tokens' queries, keys and values before their
convolution. A unit of a log is each token's query, key, value and two gates.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import kernel, launch, span
from tokenloom_model.backends.cuda.linear import activate
from tokenloom_model.backends.cuda.states import own_segments, segment_of, state_arguments
from tokenloom_model.backends.recurrent import DeltaSpec, StateSlot


@triton.jit
def _window(
    inputs: tl.tensor,  # At the segment's first token and the part's first channel.
    recent: tl.tensor,
    has_recent: tl.tensor,
    oldest: tl.tensor,  # Of the tokens, counted from the segment's first.
    count: tl.constexpr,
    stride: tl.tensor,
    dim: tl.constexpr,
    taps: tl.constexpr,
    taps_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> tl.tensor:
    """A head's query, key or value for `count` tokens, as they were before the convolution."""
    tap, column = tl.arange(0, taps_span)[:, None], tl.arange(0, dim_span)[None, :]
    token, inside = oldest + tap, (tap < count) & (column < dim)
    own = tl.load(inputs + token.to(tl.int64) * stride + column, inside & (token >= 0), 0.0)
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
    channels: tl.constexpr,  # Of the weights.
    stride: tl.tensor,  # Of the inputs.
    dim: tl.constexpr,
    taps: tl.constexpr,
    taps_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> tl.tensor:
    tap, column = tl.arange(0, taps_span)[:, None], tl.arange(0, dim_span)[None, :]
    weight = tl.load(weights + tap * channels + column, (tap < taps) & (column < dim), 0.0)
    oldest = token - taps + 1
    window = _window(
        inputs, recent, has_recent, oldest, taps, stride, dim, taps, taps_span, dim_span
    )
    return activate(tl.sum(window * weight, 0), activation)


@triton.jit
def _keep_recent(
    inputs: tl.tensor,
    recent: tl.tensor,
    has_recent: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    dim: tl.constexpr,
    taps: tl.constexpr,
    taps_span: tl.constexpr,
    dim_span: tl.constexpr,
) -> None:
    tap, column = tl.arange(0, taps_span)[:, None], tl.arange(0, dim_span)[None, :]
    oldest = tokens - taps + 1
    last = _window(
        inputs, recent, has_recent, oldest, taps - 1, stride, dim, taps, taps_span, dim_span
    )
    tl.debug_barrier()  # Every thread has read before any writes.
    tl.store(target + tap * dim + column, last, (tap < taps - 1) & (column < dim))


@triton.jit
def _log(inputs: tl.tensor, log: tl.tensor, count: tl.constexpr, count_span: tl.constexpr) -> None:
    column = tl.arange(0, count_span)
    tl.store(log + column, tl.load(inputs + column, column < count), column < count)


@kernel("table", "segments", "first_unit", "redoes")
def _delta_net(
    qkv: tl.tensor,
    gates: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    time_bias: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    segments: int,
    first_unit: int,
    redoes: int,  # If 1, the logs are the inputs, and there is no output.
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
    logged: tl.constexpr = 2 * key_dim + value_dim + 2
    # It is no constant, since two compilations might add up a head's sums in different orders.
    redo = redoes != 0
    stride = tl.where(redo, logged, channels)
    q_kept = key_dim * value_dim
    k_kept = q_kept + (taps - 1) * key_dim
    v_kept = k_kept + (taps - 1) * key_dim
    row, column = tl.arange(0, key_span)[:, None], tl.arange(0, value_span)
    cell, inside = (
        row * value_dim + column[None, :],
        (row < key_dim) & (column < value_dim)[None, :],
    )

    for segment in range(tl.program_id(0), own_segments(segments)):
        is_mine, first, tokens, source, target, log, known, kept, logs = segment_of(
            table, segment, cache, unit, blocks, block_stride, units_per_block, unit_floats
        )
        if is_mine:
            x = qkv + first * channels
            qs, ks, vs = x + q_at, x + k_at, x + v_at
            if redo:
                qs, ks, vs = log, log + key_dim, log + 2 * key_dim
            state = tl.load(source + cell, inside & known, 0.0)
            for token in range(tokens):
                q = _convolved(
                    qs, source + q_kept, known, convolution + q_at, token,
                    activation, channels, stride, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                k = _convolved(
                    ks, source + k_kept, known, convolution + k_at, token,
                    activation, channels, stride, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                v = _convolved(
                    vs, source + v_kept, known, convolution + v_at, token,
                    activation, channels, stride, value_dim, taps, taps_span, value_span,
                )  # fmt: skip
                q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * key_dim)
                k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
                entry = log + token * logged
                if redo:
                    strength, time = tl.load(entry + logged - 2), tl.load(entry + logged - 1)
                else:
                    its_gates = gates + (first + token) * 2 * heads + head
                    strength, time = tl.load(its_gates), tl.load(its_gates + heads)
                    if logs:
                        _log(qs + token * stride, entry, key_dim, key_span)
                        _log(ks + token * stride, entry + key_dim, key_dim, key_span)
                        _log(vs + token * stride, entry + 2 * key_dim, value_dim, value_span)
                        tl.store(entry + logged - 2, strength)
                        tl.store(entry + logged - 1, time)
                time += tl.load(time_bias + head)
                softplus = tl.where(time <= 20, tl.log(1 + tl.exp(tl.minimum(time, 20))), time)
                state *= tl.exp(tl.load(rates + head) * softplus)
                change = (v - tl.sum(state * k[:, None], 0)) / (1 + tl.exp(-strength))
                state += k[:, None] * change[None, :]
                at = ((first + token) * heads + head) * value_dim + column
                tl.store(out + at, tl.sum(state * q[:, None], 0), column < value_dim * (1 - redoes))
            if kept:
                _keep_recent(
                    qs, source + q_kept, known, target + q_kept, tokens,
                    stride, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                _keep_recent(
                    ks, source + k_kept, known, target + k_kept, tokens,
                    stride, key_dim, taps, taps_span, key_span,
                )  # fmt: skip
                _keep_recent(
                    vs, source + v_kept, known, target + v_kept, tokens,
                    stride, value_dim, taps, taps_span, value_span,
                )  # fmt: skip
                tl.store(target + cell, state, inside)
            tl.debug_barrier()


def delta_net(
    qkv: Tensor | None, gates: Tensor | None, spec: DeltaSpec, slot: StateSlot, table: Tensor
) -> Tensor:
    """Padding is segments with no tokens and no blocks. Its rows come out undefined."""
    out = slot.cache.new_empty((1 if qkv is None else len(qkv), spec.value_heads * spec.value_dim))
    inputs = (out, out) if qkv is None else (qkv, gates)  # Those stand in, and are not read.
    launch(
        _delta_net,
        (len(table), spec.value_heads),
        *(*inputs, spec.convolution, spec.rates, spec.time_bias, out),
        *state_arguments(slot, table, redoes=qkv is None),
        *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.taps),
        *(spec.activation.value, spec.tiled, *map(span, (spec.taps, spec.key_dim, spec.value_dim))),
        warps=8,
    )
    return out[:0] if qkv is None else out
