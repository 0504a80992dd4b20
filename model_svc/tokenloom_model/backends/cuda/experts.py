"""A mixture of experts. Its grids follow from the number of tokens alone, so it can be in a graph.

Each of a token's experts is a pick. Picks are sorted by expert and cut into tiles, each of which is
a tile of that expert's linear layer. A token then adds up its picks, the best first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda.cache import sequence_of
from tokenloom_model.backends.cuda.launch import INFINITY, kernel, launch, span, tiles
from tokenloom_model.backends.cuda.linear import Linear, depth_for, linear_tile, operand, widened
from tokenloom_model.backends.ops import ExpertsSpec

_TILE = 32  # Picks, and as many columns.


@dataclass(frozen=True)
class Experts:
    spec: ExpertsSpec
    up: Linear  # With a first dimension of experts.
    down: Linear


def stacked(layers: Sequence[Linear]) -> Linear:
    """One launch serves them all, so they are widened if they are not stored alike."""
    every = [part for layer in layers for part in layer.parts]
    forms = {(part.coding, part.order is None) for part in every}
    rotated = any(part.spread is not None for part in every)  # Each by a spread of its own.
    if len(every) > len(layers) or len(forms) > 1 or rotated:
        layers = list(map(widened, layers))
    parts = [layer.parts[0] for layer in layers]
    part = parts[0]._replace(
        rows=torch.stack([each.rows for each in parts]),
        order=stack_if_given([each.order for each in parts]),
    )
    return replace(layers[0], parts=(part,), bias=stack_if_given([each.bias for each in layers]))


def stack_if_given(tensors: Sequence[Tensor | None]) -> Tensor | None:
    given = [each for each in tensors if each is not None]
    return torch.stack(given) if given else None


@kernel()
def _route(
    scores: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    count: tl.constexpr,
    used: tl.constexpr,
    normalised: tl.constexpr,
    count_span: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, count_span)
    score = tl.load(scores + token * count + expert, expert < count, -INFINITY)
    ranked = tl.where(score == score, score, -INFINITY)  # Padding's may be anything.
    rank = tl.full((count_span,), used, tl.int32)
    for place in range(used):
        left = (rank == used) & (expert < count)
        best = tl.max(tl.where(left, ranked, -INFINITY))
        first = tl.min(tl.where(left & (ranked == best), expert, count))
        rank = tl.where(expert == first, place, rank)
    picked, weight = rank < used, tl.exp(score - tl.max(ranked))
    weight = weight / tl.sum(tl.where(picked, weight, 0.0) if normalised else weight)
    every = tl.sum(score)
    weight = tl.where(every == every, weight, every)
    if scales is not None:
        weight *= tl.load(scales + expert, picked, 0.0)
    tl.store(chosen + token * used + rank, expert, picked)
    tl.store(weights + token * used + rank, weight, picked)


@kernel("picks", "firsts", "first_tiles")
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    picks: tl.tensor,  # In order of expert.
    firsts: tl.tensor,  # [count + 1]: where each expert's begin.
    first_tiles: tl.tensor,
    count: tl.constexpr,
    picks_a_row: tl.constexpr,  # Of x.
    coding: tl.constexpr,
    inputs: tl.constexpr,
    columns: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    expert = sequence_of(tl.program_id(0), first_tiles, count)
    if expert == count:
        return
    tile = tl.program_id(0) - tl.load(first_tiles + expert)
    place = (tl.load(firsts + expert) + tile * size + tl.arange(0, size))[:, None]
    inside = place < tl.load(firsts + expert + 1)
    pick, rows = tl.load(picks + place, inside, 0), expert.to(tl.int64) * columns
    its_bias, its_order = bias, order
    if bias is not None:
        its_bias = bias + rows
    if order is not None:
        its_order = order + expert * inputs
    its_weight = weight + rows * (inputs if coding is None else coding.row_bytes)
    linear_tile(
        x, its_weight, its_order, its_bias, None, out, pick // picks_a_row, pick, inside,
        coding, inputs, columns, activation, gated, size, depth,
    )  # fmt: skip


@kernel()
def _add_up(
    outputs: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    used: tl.constexpr,
    width: tl.constexpr,
    size: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * size + tl.arange(0, size)
    total = tl.full((size,), 0, tl.float32)
    for rank in range(used):
        pick = token * used + rank
        total += tl.load(weights + pick) * tl.load(
            outputs + pick * width + column, column < width, 0.0
        )
    if residual is not None:
        total += tl.load(residual + token * width + column, column < width, 0.0)
    tl.store(out + token * width + column, total, column < width)


def experts(
    x: Tensor,
    scores: Tensor,
    layer: Experts,
    residual: Tensor | None,
    show: Callable[[Linear, Tensor], None],  # Is given each stack's inputs before it is run.
) -> Tensor:
    (tokens, width), count, spec = x.shape, scores.shape[1], layer.spec
    weights = scores.new_empty(tokens * spec.used)
    chosen = torch.zeros_like(weights, dtype=torch.int32)
    launch(
        *(_route, (tokens,), scores, spec.scales, chosen, weights),
        *(count, spec.used, spec.normalised, span(count)),
        warps=1,
    )
    in_order, picks = chosen.sort(stable=True)
    each = torch.arange(count + 1, dtype=torch.int32, device=x.device)
    firsts = torch.searchsorted(in_order, each, out_int32=True)
    first_tiles = ((firsts.diff(prepend=firsts[:1]) + _TILE - 1) // _TILE).cumsum(
        0, dtype=torch.int32
    )

    def through(x: Tensor, linear: Linear, activation: Activation, dtype: torch.dtype) -> Tensor:
        show(linear, x)
        (rows, inputs, coding, order, _), x = linear.parts[0], operand(x, linear)
        columns = linear.columns
        out = x.new_empty((len(picks), linear.outputs), dtype=dtype)
        launch(
            _grouped,
            (len(picks) // _TILE + min(count, len(picks)), tiles(columns, _TILE)),
            *(x, rows, order, linear.bias, out, picks, firsts, first_tiles),
            *(count, spec.used if linear.gated else 1, coding, inputs, columns, activation.value),
            *(linear.gated, _TILE, depth_for(x.dtype, _TILE)),
            stages=3,
        )
        return out

    dtype = layer.up.dtype
    hidden = through(x, layer.up, spec.activation, dtype)
    outputs = through(hidden, layer.down, Activation.IDENTITY, torch.float32)
    out = outputs.new_empty((tokens, width))
    launch(
        _add_up, (tokens, tiles(width, 512)), outputs, weights, residual, out, spec.used, width, 512
    )
    return out
