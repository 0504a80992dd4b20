"""Low-rank adapters: y += scale * (x @ A.T) @ B.T, with each row's own A and B.

Rows are taken a tile at a time, and a tile's first row with an adapter leads all its others with
that one. No size here depends on the batch or on which other adapters are loaded, so no bit does.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import dot, kernel, launch, tiles
from tokenloom_model.backends.ops import Lora

_ROWS = _RANKS = tl.constexpr(16)
_DEPTH, _COLUMNS = tl.constexpr(64), tl.constexpr(128)
_WORDS = tl.constexpr(5)


class Loras:
    def __init__(
        self, each: Sequence[Sequence[Lora]], gated: bool, device: torch.device, dtype: torch.dtype
    ):
        self.projections, self.step = max(map(len, each)), 2 if gated else 1
        every = [lora for own in each for lora in own]
        self.rank = max(len(lora.down) for lora in every)
        self.outputs = max(len(lora.up) for lora in every)
        matrices = [part.flatten() for lora in every for part in (lora.down, lora.up)]
        self.weights = torch.cat([matrix.to(dtype) for matrix in matrices]).to(device)
        # Where A and B begin, the rank, the outputs and their first column. Adapter 0 is none.
        table = torch.zeros(len(each) + 1, self.projections, _WORDS.value, dtype=torch.int64)
        scales, start = torch.zeros(table.shape[:2]), 0
        for adapter, own in enumerate(each, 1):
            for place, (first, down, up, scale) in enumerate(own):
                column = int(first > 0) if gated else first  # A gate is followed by its value.
                words = start, start + down.numel(), len(down), len(up), column
                table[adapter, place], scales[adapter, place] = torch.tensor(words), scale
                start += down.numel() + up.numel()
        self.table, self.scales = table.to(device), scales.to(device)


@triton.jit
def _rows_led(adapters: tl.tensor, rows: int) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's adapter, or 0 if its row does not lead; its tile's rows; and which it leads."""
    own = tl.program_id(0)
    row = own // _ROWS * _ROWS + tl.arange(0, _ROWS)
    adapter = tl.load(adapters + own)
    led = tl.load(adapters + row, row < rows, -1) == adapter
    leads = tl.min(tl.where(led, row, rows)) == own
    return tl.where(leads, adapter, 0), row[:, None].to(tl.int64), led[:, None]


@kernel("adapters", "rows", "projections", "width")
def _shrink(
    x: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,  # [rows, projections, width]
    rows: int,
    projections: int,
    width: int,
    inputs: tl.constexpr,
) -> None:
    adapter, row, led = _rows_led(adapters, rows)
    entry = table + (adapter * projections + tl.program_id(1)) * _WORDS
    rank = tl.load(entry + 2)
    if tl.program_id(2) * _RANKS < rank:
        along, column = tl.arange(0, _DEPTH), tl.program_id(2) * _RANKS + tl.arange(0, _RANKS)
        down = weights + tl.load(entry) + column[None, :] * inputs + along[:, None]
        total = tl.full((_ROWS, _RANKS), 0, tl.float32)
        for done in range(0, inputs, _DEPTH):
            left = along < inputs - done
            a = tl.load(x + row * inputs + done + along[None, :], led & left[None, :], 0.0)
            total = dot(
                a, tl.load(down + done, (column < rank)[None, :] & left[:, None], 0.0), total
            )
        at = low + (row * projections + tl.program_id(1)) * width + column[None, :]
        tl.store(at, total.to(low.dtype.element_ty), led)


@kernel("adapters", "rows", "projections", "width")
def _expand(
    low: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    adapters: tl.tensor,
    y: tl.tensor,
    rows: int,
    projections: int,
    width: int,
    columns: tl.constexpr,
    step: tl.constexpr,
) -> None:
    adapter, row, led = _rows_led(adapters, rows)
    index = adapter * projections + tl.program_id(1)
    entry = table + index * _WORDS
    rank, outputs = tl.load(entry + 2).to(tl.int32), tl.load(entry + 3)
    if tl.program_id(2) * _COLUMNS < outputs:
        along = tl.arange(0, _RANKS)
        output = (tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
        own = low + (row * projections + tl.program_id(1)) * width + along[None, :]
        up = weights + tl.load(entry + 1) + output * rank + along[:, None]
        total = tl.full((_ROWS, _COLUMNS), 0, tl.float32)
        for done in range(0, rank, _RANKS):
            b = tl.load(up + done, (output < outputs) & (along < rank - done)[:, None], 0.0)
            total = dot(tl.load(own + done, led, 0.0), b, total)
        at, wanted = (
            y + row * columns + tl.load(entry + 4) + output * step,
            led & (output < outputs),
        )
        tl.store(at, tl.load(at, wanted) + total * tl.load(scales + index), wanted)


def add_loras(y: Tensor, x: Tensor, loras: Loras, adapters: Tensor) -> None:
    """In place. `y` is float32, and in a gated layer each gate is followed by its value."""
    (rows, inputs), count = x.shape, loras.projections
    blocks = tiles(loras.rank, _RANKS.value)
    low = loras.weights.new_empty((rows, count, width := blocks * _RANKS.value))
    launch(
        *(_shrink, (rows, count, blocks), x.to(low.dtype), loras.weights, loras.table),
        *(adapters, low, rows, count, width, inputs),
    )
    launch(
        *(_expand, (rows, count, tiles(loras.outputs, _COLUMNS.value)), low, loras.weights),
        *(loras.table, loras.scales, adapters, y, rows, count, width, y.shape[1], loras.step),
    )
