"""Draws a token by Gumbel-max. reference_sampling.py is the specification, which is frozen.

Each filter keeps the logits at or above some floor, which bisection finds, so nothing is sorted.
"""

from collections.abc import Iterable

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_model.backends.cpu.library import SAMPLING_STRUCT
from tokenloom_model.backends.cuda.launch import INFINITY, kernel, launch
from tokenloom_model.backends.cuda.logits import ENTRY, LANES, WARPS, best_of, lane_bests
from tokenloom_model.scheduling.queries import SamplingParams

DRAW_WORDS = tl.constexpr(SAMPLING_STRUCT.size // 4)
_LOWEST = tl.constexpr(float(np.finfo(np.float32).min))


def pack_draws(draws: Iterable[SamplingParams]) -> NDArray[np.int32]:
    packed = bytearray().join(SAMPLING_STRUCT.pack(*draw) for draw in draws)
    return np.frombuffer(packed, np.int32).reshape(-1, DRAW_WORDS.value)


@triton.jit
def _split(
    row: tl.tensor, size: tl.constexpr, pivot: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The weight at or above the pivot, the least logit there, and the greatest one below.

    A token weighs 1, or with a temperature its probability as a whole number.
    """
    weight = tl.full((LANES,), 0, tl.int64)
    above = tl.full((LANES,), INFINITY, tl.float32)
    below = tl.full((LANES,), -INFINITY, tl.float32)
    for first in range(0, size, LANES):
        at = first + tl.arange(0, LANES)
        x = tl.load(row + at, at < size, -INFINITY)
        if temperature is None:
            weight += (x >= pivot).to(tl.int64)
        else:
            mass = tl.exp(tl.div_rn(x - peak, temperature)) * 1099511627776.0  # 2**40
            weight += tl.where(x >= pivot, mass, 0.0).to(tl.int64)
        above = tl.minimum(above, tl.where(x >= pivot, x, INFINITY))
        below = tl.maximum(below, tl.where(x >= pivot, -INFINITY, x))
    return tl.sum(weight).to(tl.float64), tl.min(above), tl.max(below)


@triton.jit
def _raise_floor(
    row: tl.tensor,
    size: tl.constexpr,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """The highest floor that keeps `wanted` tokens, or with a temperature that share of mass."""
    total, low, _ = _split(row, size, floor, peak, temperature)
    if temperature is not None:
        wanted *= total
    high = peak
    while low < high:  # Both are logits of the row, and each round moves one of them inwards.
        pivot = low * 0.5 + high * 0.5
        pivot = tl.where((pivot > low) & (pivot < high), pivot, high)
        weight, above, below = _split(row, size, pivot, peak, temperature)
        low = tl.where(weight >= wanted, above, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _noise_words(draw: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Philox's word for each of the LANES tokens from `first` on."""
    low = tl.load(draw + 4).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(draw + 5).to(tl.uint32, bitcast=True).to(tl.uint64)
    zero = tl.full((LANES // 4,), 0, tl.int32)
    quad = first // 4 + tl.arange(0, LANES // 4)
    index, position = zero + tl.load(draw + 6), zero + tl.load(draw + 7)
    a, b, c, d = tl.philox(high << 32 | low, quad, position, index, zero)
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@kernel("draws", "wanted", "places", "entries")
def _sample(
    logits: tl.tensor,
    draws: tl.tensor,
    wanted: tl.tensor,
    places: tl.tensor,
    entries: tl.tensor,
    size: tl.constexpr,
) -> None:
    if tl.load(wanted + tl.program_id(0)) == 0:
        return
    row = logits + tl.program_id(0).to(tl.int64) * size
    draw = draws + tl.program_id(0) * DRAW_WORDS
    temperature, top_k = tl.load(draw).to(tl.float32, bitcast=True), tl.load(draw + 1)
    top_p = tl.load(draw + 2).to(tl.float32, bitcast=True)
    min_p = tl.load(draw + 3).to(tl.float32, bitcast=True)

    bests, ids = lane_bests(row, size, INFINITY)
    peak, winner = best_of(bests, ids)
    if tl.abs(peak) == INFINITY:
        winner = tl.full((), -1, tl.int32)
    elif temperature != 0:
        floor = tl.full((), _LOWEST, tl.float32)
        if (top_k > 0) & (top_k < size):  # One of 2**31 or more reads as negative.
            floor = _raise_floor(row, size, floor, peak, None, top_k.to(tl.float64))
        if top_p < 1:
            floor = _raise_floor(row, size, floor, peak, temperature, top_p.to(tl.float64))
        record = tl.full((), -INFINITY, tl.float64)
        for first in range(0, size, LANES):
            at = first + tl.arange(0, LANES)
            x = tl.load(row + at, at < size, -INFINITY)
            scaled = tl.div_rn(x - peak, temperature)
            scaled = tl.where((x >= floor) & (tl.exp(scaled) >= min_p), scaled, -INFINITY)
            words = _noise_words(draw, first)
            # No noise exceeds -log(1 - u), which spares most tiles the logarithms in float64.
            rest = ((words ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.3283064365386963e-10  # 2**-32
            if tl.max(scaled - tl.log(rest)).to(tl.float64) + 0.01 > record:
                uniform = (words.to(tl.float64) + 0.5) * 2.3283064365386963e-10
                score, token = best_of(scaled.to(tl.float64) - tl.log(-tl.log(uniform)), at)
                winner = tl.where(score > record, token, winner)
                record = tl.maximum(score, record)
    tl.store(entries + tl.load(places + tl.program_id(0)).to(tl.int64) * ENTRY, winner)


def sample(logits: Tensor, draws: Tensor, wanted: Tensor, places: Tensor, entries: Tensor) -> None:
    """Puts each row's token, or -1, in the entry at its place."""
    rows, size = logits.shape
    launch(_sample, (rows,), logits, draws, wanted, places, entries, size, warps=WARPS)
