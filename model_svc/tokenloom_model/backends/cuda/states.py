"""How recurrent kernels find a segment's units, and the simplest such kernel, the delay.

There is a program for each segment and unit. A segment that reads what an earlier one of the step
may write must follow it, so the first program takes all of those in order.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import kernel, launch, span
from tokenloom_model.backends.recurrent import DelaySpec, StateSlot

_TOKENS = tl.constexpr(16)  # That the delay moves at a time.


def state_arguments(slot: StateSlot, table: Tensor, redoes: bool) -> tuple[Tensor | int, ...]:
    cache, blocks = slot.cache, (table.shape[1] - 2) // 3
    places = cache, table, len(table), slot.first, int(redoes)
    return *places, blocks, cache.stride(0), *cache.shape[1:]


@triton.jit
def own_segments(segments: tl.tensor) -> tl.tensor:
    """Where those that the program must look at end."""
    return tl.where(tl.program_id(0) == 0, segments, tl.program_id(0) + 1)


@triton.jit
def segment_of(
    table: tl.tensor,
    segment: tl.tensor,
    cache: tl.tensor,
    unit: tl.tensor,
    blocks: tl.constexpr,
    block_stride: tl.constexpr,
    units_per_block: tl.constexpr,
    unit_floats: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Whether it is this program's, its first row and its count of them, where its source, target
    and log lie, and whether it has each of those.
    """
    entry = table + segment * (2 + 3 * blocks)
    first, tokens = tl.load(entry).to(tl.int64), tl.load(entry + 1) - tl.load(entry)
    at, units = entry + 2 + unit // units_per_block, cache + unit % units_per_block * unit_floats
    source = tl.load(at).to(tl.int64)
    target, log = tl.load(at + blocks).to(tl.int64), tl.load(at + 2 * blocks).to(tl.int64)
    # Only a decoding row has a log, and its source is from an earlier step.
    apart = ((target >= 0) & (source == target)) | (log >= 0)
    is_mine = (tl.program_id(0) == tl.where(apart, segment, 0)) & ((target >= 0) | (tokens > 0))
    return (
        is_mine, first, tokens,
        units + source * block_stride, units + target * block_stride, units + log * block_stride,
        tl.full((1, 1), 0, tl.int64) <= source, target >= 0, log >= 0,
    )  # fmt: skip


@kernel("table", "segments", "first_unit", "redoes")
def _delay(
    x: tl.tensor,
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
    width: tl.constexpr,
    piece: tl.constexpr,
    piece_span: tl.constexpr,
) -> None:
    unit, own = first_unit + tl.program_id(1), tl.arange(0, piece_span)[None, :]
    column = tl.program_id(1) * piece + own
    inside = (own < piece) & (column < width)
    for segment in range(tl.program_id(0), own_segments(segments)):
        is_mine, first, tokens, source, target, log, known, kept, logs = segment_of(
            table, segment, cache, unit, blocks, block_stride, units_per_block, unit_floats
        )
        if is_mine:
            last = tl.load(source + own, inside & known, 0.0)
            if redoes != 0:
                if tokens > 0:
                    last = tl.load(log + (tokens - 1) * piece + own, inside)
            elif tokens > 0:
                tl.store(out + first * width + column, last, inside)
                for done in range(0, tokens, _TOKENS):
                    token = done + tl.arange(0, _TOKENS)[:, None]
                    at = (first + token) * width + column
                    values = tl.load(x + at, inside & (token < tokens)).to(tl.float32)
                    tl.store(out + at + width, values, inside & (token < tokens - 1))
                    if logs:
                        tl.store(log + token * piece + own, values, inside & (token < tokens))
                last = tl.load(x + (first + tokens - 1) * width + column, inside).to(tl.float32)
            tl.debug_barrier()  # Every thread has read before any writes.
            if kept:
                tl.store(target + own, last, inside)
            tl.debug_barrier()


def delay(x: Tensor | None, spec: DelaySpec, slot: StateSlot, table: Tensor) -> Tensor:
    """Padding is segments with no tokens and no blocks. Its rows come out undefined."""
    out = slot.cache.new_empty((1 if x is None else len(x), spec.width))
    launch(
        *(_delay, (len(table), spec.units), out if x is None else x, out),
        *state_arguments(slot, table, redoes=x is None),
        *(spec.width, spec.piece, span(spec.piece)),
    )
    return out[:0] if x is None else out
