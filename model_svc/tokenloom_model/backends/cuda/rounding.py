"""Rounds float layers for --precision int8 and int4, each once its inputs have been seen.

The method is that of the CPU's int4: see cpu/src/coded_rounding.h. No sum is left to torch, whose
order follows the device, so the same inputs give the same weights on any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.cuda import codings, linear
from tokenloom_model.backends.cuda.experts import stack_if_given
from tokenloom_model.backends.cuda.linear import Linear, Packed
from tokenloom_model.backends.cuda.rotation import BLOCK, WEIGHT_FACTOR, rotate
from tokenloom_model.backends.quantised import INT4_HEAD_BITS, Groups, int4_bits

_VALUES_AT_ONCE = 1 << 24
_TRIES = [0.25 * step for step in range(-6, 6)]  # Codes by which a block's peak passes the lowest.
_FLOOR = 0.05  # Keeps an input that seems to be of no account from being lost altogether.


@dataclass
class _Source:
    matrices: list[Tensor]  # Still on the host.
    bits: int
    experts: int = 0  # If the layer is a stack of them.


class Rounding:
    """A layer has no parts while it waits."""

    def __init__(self, precision: str, device: torch.device, dtype: torch.dtype):
        self.waiting: dict[Linear, _Source] = {}
        self._precision, self._device, self._dtype = precision, device, dtype

    def add(self, matrices: Sequence[Tensor], bias: Tensor | None, gated: bool) -> Linear:
        layer = Linear((), linear.pack_bias(bias, gated, self._device), gated, self._dtype)
        size = matrices[0].shape[1], sum(map(len, matrices)), gated
        bits = 8 if self._precision == "int8" else int4_bits(*size)
        self.waiting[layer] = _Source(list(matrices), bits)
        return layer

    def mark_head(self, layer: Linear) -> None:
        if source := self.waiting.get(layer):
            source.bits = max(source.bits, INT4_HEAD_BITS)

    def stack(self, experts: Sequence[Linear]) -> Linear:
        """They are rounded as one layer, so that one rotation of the inputs serves all."""
        sources = [self.waiting.pop(each) for each in experts]
        layer = replace(experts[0], bias=stack_if_given([each.bias for each in experts]))
        matrices = [matrix for each in sources for matrix in each.matrices]
        self.waiting[layer] = _Source(matrices, sources[0].bits, len(experts))
        return layer

    def rows_of(self, table: Linear, ids: Tensor) -> Tensor:
        return self.waiting[table].matrices[0][ids.cpu()].to(self._device, torch.float32)

    def round(self, layer: Linear, x: Tensor | None) -> Groups:
        """Gives it its part, and returns that part's matrix."""
        source = self.waiting.pop(layer)
        matrix, spread = rounded(source.matrices, source.bits, x, self._device)
        rows, coding = codings.pack(matrix, self._device)
        rows = torch.unflatten(rows, 0, (source.experts, -1)) if source.experts else rows
        rows = linear.in_order(rows, layer.gated, rows.dim() - 2)
        layer.parts = (Packed(rows, matrix.shape[1], coding, spread=spread),)
        return matrix


def rounded(
    matrices: Sequence[Tensor], bits: int, x: Tensor | None, device: torch.device
) -> tuple[Groups, Tensor]:
    """The matrices end to end and their spread, as rotation.py has them. `x` is some inputs."""
    at_once = max(1, _VALUES_AT_ONCE // matrices[0].shape[1])
    pieces = [rows for matrix in matrices for rows in torch.split(matrix, at_once)]
    squares = [_sum(rows.to(device).float().square(), 0) for rows in pieces]
    spread = _unevenness(torch.cat(squares))
    if x is not None:  # Made-up tokens may overflow.
        spread /= _unevenness(x.float().nan_to_num(0, 0, 0).square())
    spread = _root(spread)
    results = [
        _round_blocks(rotate(rows.to(device).float() / spread * WEIGHT_FACTOR.value), bits)
        for rows in pieces
    ]
    codes, scales = (torch.cat(each).flatten(1) for each in zip(*results, strict=True))
    return Groups(bits, BLOCK.value, codes, scales), spread


def _unevenness(squares: Tensor) -> Tensor:
    """Each column's size against the usual one."""
    sizes = _root(_sum(squares, 0)[0])
    return sizes / (_sum(sizes, 0) * (1 / len(sizes))).clamp(min=1e-30) + _FLOOR


def _round_blocks(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Each takes the scale with the least squared error of those tried."""
    weights, centre = torch.unflatten(rows, 1, (-1, BLOCK.value)), 2 ** (bits - 1)

    def steps_of(scale: Tensor) -> Tensor:
        return (weights / scale).nan_to_num_(0, 0, 0).round_().clamp_(-centre, centre - 1)

    lowest, highest = weights.aminmax(dim=2, keepdim=True)
    peak = torch.where(highest > -lowest, highest, lowest)
    best, best_gain = peak * 0, torch.zeros_like(peak)  # Damaged weights stay NaN.
    for extra in _TRIES:
        steps = steps_of(peak * (-1 / (centre + extra)))
        along = _sum(steps * weights, 2)
        scale = along / _sum(steps.square(), 2).clamp(min=1)
        best = torch.where((gain := scale * along) > best_gain, scale, best)
        best_gain = torch.maximum(gain, best_gain)
    return (steps_of(best.half().float()) + centre).byte(), best.half()


def _root(values: Tensor) -> Tensor:
    """Torch's float32 root on a CPU is not always the nearest float."""
    return values.double().sqrt().float()


def _sum(values: Tensor, dim: int) -> Tensor:
    """By halves. The dimension stays, with a length of one."""
    while (length := values.shape[dim]) > 1:
        if length % 2:
            values = functional.pad(values, (0, 0) * (values.dim() - dim - 1) + (0, 1))
        values = torch.add(*values.chunk(2, dim))
    return values
