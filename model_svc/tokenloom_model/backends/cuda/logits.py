"""Log-probabilities and the best tokens. One program takes a row of the vocabulary.

A kernel that is given a number for each row leaves out the rows whose number is 0, so that one
fixed launch serves a batch of any mix. What they find goes into *entries*: rows of three 32-bit
words, which are a token, its value, and the model's own log-probability for it.
"""

import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import INFINITY, kernel, launch, span, tiles

ENTRY = tl.constexpr(3)
LANES = tl.constexpr(4096)  # Token t is always in lane t % LANES, which fixes the order of a sum.
WARPS = 16


@triton.jit
def lane_bests(row: tl.tensor, size: tl.constexpr, nan: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each lane's largest value, with NaN counted as `nan`, and the lowest id that has it."""
    lane = tl.arange(0, LANES)
    best, ids = tl.full((LANES,), -INFINITY, tl.float32), lane
    for first in tl.range(0, size, LANES, loop_unroll_factor=4):
        x = tl.load(row + first + lane, first + lane < size, -INFINITY)
        x = tl.where(x == x, x, nan)
        ids = tl.where(x > best, first + lane, ids)
        best = tl.where(x > best, x, best)
    return best, ids


@triton.jit
def best_of(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, ...]:
    """The largest value, and the lowest id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 0x7FFFFFFF))


@kernel("wanted")
def _log_softmax(logits: tl.tensor, out: tl.tensor, wanted: tl.tensor, size: tl.constexpr) -> None:
    if tl.load(wanted + tl.program_id(0)) == 0:
        return
    start, lane = tl.program_id(0).to(tl.int64) * size, tl.arange(0, LANES)
    peaks, _ = lane_bests(logits + start, size, INFINITY)
    peak = tl.max(peaks)
    mass = tl.full((LANES,), 0, tl.float32)
    for first in range(0, size, LANES):
        at = first + lane
        mass += tl.exp(tl.load(logits + start + at, at < size, -INFINITY) - peak)
    log_mass = tl.log(tl.sum(mass))
    for first in range(0, size, LANES):
        at = first + lane
        x = tl.load(logits + start + at, at < size, 0.0)
        tl.store(out + start + at, x - peak - log_mass, at < size)


def log_softmax(logits: Tensor, out: Tensor, wanted: Tensor) -> None:
    """`out` may be `logits`."""
    launch(_log_softmax, (len(logits),), logits, out, wanted, logits.shape[1], warps=WARPS)


@kernel("counts", "places", "entries")
def _top_k(
    values: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    entries: tl.tensor,
    size: tl.constexpr,
    lane_length: tl.constexpr,
) -> None:
    """Takes the best of the lanes' bests, and then reads only that lane again for its next."""
    count = tl.load(counts + tl.program_id(0))
    if count == 0:
        return
    row = values + tl.program_id(0).to(tl.int64) * size
    entry = entries + tl.load(places + tl.program_id(0)).to(tl.int64) * ENTRY
    bests, ids = lane_bests(row, size, -INFINITY)
    for rank in range(count):
        value, token = best_of(bests, ids)
        tl.store(entry + rank * ENTRY, token)
        tl.store(entry + rank * ENTRY + 1, value.to(tl.int32, bitcast=True))
        peers = token % LANES + tl.arange(0, lane_length) * LANES
        x = tl.load(row + peers, peers < size, -INFINITY)
        x = tl.where(x == x, x, -INFINITY)
        untaken = (x < value) | ((x == value) & (peers > token))
        value, peer = best_of(tl.where(untaken, x, -INFINITY), tl.where(untaken, peers, size))
        bests = tl.where(ids == token, value, bests)
        ids = tl.where(ids == token, peer, ids)


def top_k(values: Tensor, counts: Tensor, places: Tensor, entries: Tensor) -> None:
    """Fills each row's entries from its place on. No count may exceed the length of a row."""
    rows, size = values.shape
    lane_length = span(tiles(size, LANES.value))
    launch(_top_k, (rows,), values, counts, places, entries, size, lane_length, warps=WARPS)


@kernel("counts", "targets", "places", "entries")
def _look_up(
    logprobs: tl.tensor,
    counts: tl.tensor,
    targets: tl.tensor,
    places: tl.tensor,
    entries: tl.tensor,
    size: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    count, target = tl.load(counts + row), tl.load(targets + row)
    for first in range(0, count, 128):
        index = first + tl.arange(0, 128)
        entry = entries + (tl.load(places + row) + index).to(tl.int64) * ENTRY
        token = tl.where(target < 0, tl.load(entry, index < count, -1), target)
        value = tl.load(logprobs + row.to(tl.int64) * size + token, (index < count) & (token >= 0))
        tl.store(entry + 2, value.to(tl.int32, bitcast=True), index < count)


def look_up(
    logprobs: Tensor, counts: Tensor, targets: Tensor, places: Tensor, entries: Tensor
) -> None:
    """Gives entries the log-probability of their token, or of the row's target if it has one."""
    rows, size = logprobs.shape
    launch(_look_up, (rows,), logprobs, counts, targets, places, entries, size)


@kernel("firsts")
def _pool(scores: tl.tensor, firsts: tl.tensor, size: tl.constexpr) -> None:
    edge = tl.load(firsts + tl.program_id(0))
    if edge == 0:
        return
    row, lane = scores + tl.program_id(0).to(tl.int64) * size, tl.arange(0, LANES)
    bests = tl.full((LANES,), -INFINITY, tl.float32)
    peaks = bests
    for first in range(0, size, LANES):
        x = tl.load(row + first + lane, first + lane < size, -INFINITY)
        bests = tl.maximum(bests, tl.where(first + lane < edge, x, -INFINITY))
        peaks = tl.maximum(peaks, tl.where(first + lane < edge, -INFINITY, x))
    peak, mass = tl.max(peaks), tl.full((LANES,), 0, tl.float32)
    for first in range(edge, size, LANES):
        mass += tl.exp(tl.load(row + first + lane, first + lane < size, -INFINITY) - peak)
    if peak + tl.log(tl.sum(mass)) > tl.max(bests):
        for first in range(0, edge, LANES):
            tl.store(row + first + lane, -INFINITY, first + lane < edge)


def pool(scores: Tensor, firsts: Tensor) -> None:
    """Takes each row's `Edits.pooled_from`."""
    launch(_pool, (len(scores),), scores, firsts, scores.shape[1], warps=WARPS)
