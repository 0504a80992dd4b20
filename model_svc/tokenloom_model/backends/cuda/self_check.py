"""Tries the kernels on the device at start: against the reference, and against themselves.

All tiles take a sum in one order, but they may use different tensor-core instructions, and NVIDIA
does not promise that those round alike. A tile whose bits differ from the smallest one's is
dropped. If even that one's follow the batch, the back end is not exact.
"""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import attention, cache, rotation
from tokenloom_model.backends.cuda.attention import AttentionTiles
from tokenloom_model.backends.cuda.launch import TooLargeError, tiles
from tokenloom_model.backends.cuda.layers import SAMPLE_ROWS, Layers
from tokenloom_model.backends.cuda.tiling import TILES, Tiling, format_of, shape_of
from tokenloom_model.backends.errors import WrongKernelError
from tokenloom_model.backends.ops import (
    AttentionSpec,
    CacheShape,
    ExpertsSpec,
    FlatBatch,
    Lora,
    Ops,
)
from tokenloom_model.backends.quantised import Matrix, dense
from tokenloom_model.backends.recurrent import DeltaSpec, StateSlot, StateSpec
from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.cache.pool import blocks_for
from tokenloom_model.cache.state import Segment
from tokenloom_model.cache.table import ints
from tokenloom_model.runners.chunks import indices, segment_table
from tokenloom_model.scheduling.queries import Penalties, SamplingParams

_log = logging.getLogger(__name__)
_ROWS = attention.FEW_TOKENS + 8
_PICKED = slice(_ROWS - 3, _ROWS - 2)  # The row that is also run alone.
# Against the largest value. Rounding stays far below it, and a wrong index or race far above.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
AnyOps = Ops[Any, Any]


class SelfCheck:
    def __init__(self, ops: AnyOps, tiling: Tiling):
        self.varying: list[str] = []  # The kernels whose bits follow the batch.
        self._ops, self._tiling, self._reference = ops, tiling, ReferenceOps()
        self._generator = torch.Generator().manual_seed(0)
        self._expert_formats: set[str] = set()  # Those that have been checked.

    def basics(self) -> None:
        """What every model uses."""
        self.linear(self.random(_ROWS, 512))
        x, weight, table = self.random(_ROWS, 256), self.random(256), self.random(_ROWS, 64)
        logits, places = 3 * self.random(4, 5000), indices(range(_ROWS))
        draws = [SamplingParams(0.8, 40 * (n % 2), 1 - n // 2 / 5, seed=n) for n in range(4)]

        def rotated(ops: AnyOps, rows: slice) -> Tensor:
            turned, own = x[rows].to(ops.device, copy=True), places[rows].to(ops.device)
            ops.rotary(turned, 3, 64, own, table.to(ops.device))
            return turned

        def normed(ops: AnyOps, rows: slice) -> Tensor:
            own, scale = x[rows].to(ops.device), weight.to(ops.device)
            return torch.cat(
                [ops.rms_norm(own, scale, 1e-5), ops.layer_norm(own, scale, scale, 1e-5)], 1
            )

        self._by_rows("the norms", normed)
        self._by_rows("the rotary embedding", rotated)
        self._by_rows("the softmax", lambda ops, rows: ops.log_softmax(x[rows].to(ops.device)))
        ours, theirs = (
            [ops.sample(own := logits.to(ops.device), draws).cpu(), ops.top_k(own, 5)[0].cpu()]
            for ops in (self._ops, self._reference)
        )
        if not all(map(torch.equal, ours, theirs)):
            raise self._wrong("picking tokens", "other tokens")
        self._edits(logits)
        blocks = x.to(self._ops.device, self._ops.dtype, copy=True)
        pairs = indices([3, 1, 2, 3], blocks.device)
        cache.copy_blocks(blocks, pairs[2:3], pairs)
        self._compare("copying blocks", blocks[:4], x[[0, 3, 2, 2]])

    def _edits(self, logits: Tensor) -> None:
        """The history is long and repeats itself, so that threads contend for its counts."""
        chance, (rows, size) = random.Random(0), logits.shape
        history = ints(chance.choices(range(300), k=2500))
        penalties = [Penalties(history, 900, 1.3, 0.4, 0.1, {5: 2.0, size - 1: -3.0})] * rows
        masks = [chance.randbytes(4 * tiles(size, 32)) if row % 2 else None for row in range(rows)]
        ours, theirs = logits.to(self._ops.device, copy=True), logits.clone()
        for ops, scores in ((self._ops, ours), (self._reference, theirs)):
            ops.penalise(scores, penalties, [len(history) - row for row in range(rows)])
            ops.mask(scores, masks)
        if not ours.cpu().allclose(theirs, atol=1e-4):
            raise self._wrong("penalties and masks", "other scores")

    def formats(self, layers: Layers) -> None:
        """Those of these layers that are not checked yet."""
        for name in layers.samples.keys() - self._tiling.linear.keys():
            self.linear(layers.samples[name])
        for name in layers.expert_formats - self._expert_formats:
            self.experts(layers.samples.get(name) or self.random(SAMPLE_ROWS, 256) / 16)
        self._expert_formats |= layers.expert_formats

    def layers(self, attention: Sequence[AttentionSpec], states: Sequence[StateSpec]) -> None:
        """One of each shape of attention, and of each kind of state."""
        for spec in attention:
            if shape_of(spec) not in self._tiling.attention:
                self.attention(spec)
                if not spec.causal:
                    self._both_ways(spec.head_dim)
        for state in {type(each): each for each in states}.values():
            self.state(state)

    def linear(self, matrix: Matrix) -> None:
        """Settles the tiles for the matrix's format."""
        ops, bias = self._ops, self.random(matrix.shape[0])
        layer, x = ops.prepare_linear([matrix], bias, precise=True), self._spread(matrix.shape[1])
        name, results = format_of(layer.parts[0]), {}
        expected = x @ (weights := dense(matrix).float()).T + bias
        last = indices([len(weights) - 1], ops.device)
        self._compare(f"embedding with {name}", ops.embed(layer, last), weights[-1:])
        for tile in TILES:
            self._tiling.linear[name] = [tile]
            try:
                results[tile] = ops.linear(x.to(ops.device), layer)
            except TooLargeError:
                if tile == TILES[0]:
                    raise
                continue
            self._compare(name, results[tile], expected)
        self._tiling.linear[name] = [TILES[0]]
        self._same(name, ops.linear(x[_PICKED].to(ops.device), layer), results[TILES[0]][_PICKED])
        self._tiling.linear[name] = [
            tile
            for tile, result in results.items()
            if self._agrees(f"tiles of {tile.size} rows for {name}", result, results[TILES[0]])
        ]

    def rotation(self) -> None:
        x, spread = self.random(_ROWS, 600), self.random(600)

        def rotated(ops: AnyOps, rows: slice) -> Tensor:
            if ops is self._reference:
                return rotation.rotate(x * spread) / 8
            return rotation.rotate_inputs(x[rows].to(ops.device), spread.to(ops.device), ops.dtype)

        self._by_rows("rotating inputs", rotated)

    def adapters(self) -> None:
        """Two of different ranks on a gated layer, among rows that have none."""
        x, weight, places = self.random(_ROWS, 200), self.random(300, 200), torch.arange(_ROWS)
        each = [
            [Lora(first, self.random(rank, 200), self.random(150, rank), 0.25) for first in firsts]
            for rank, firsts in ((20, (0, 150)), (3, (150,)))
        ]
        places = ((places - _PICKED.start + 1) % 3).int()

        def adapted(ops: AnyOps, rows: slice) -> Tensor:
            layer = ops.prepare_linear([weight], gated=True, precise=True)
            loras, own = ops.prepare_loras(each, gated=True), places[rows].to(ops.device)
            return ops.adapted_linear(x[rows].to(ops.device), layer, loras, own, Activation.SIGMOID)

        self._by_rows("adapters", adapted)

    def _both_ways(self, dim: int) -> None:
        """An encoder's attention, for a short text beside a longer one and alone."""
        spec, qkv = AttentionSpec(1, 1, dim, dim**-0.5, causal=False), self.random(_ROWS, 3 * dim)

        def attend(ops: AnyOps, *counts: int) -> Tensor:
            blocks = blocks_for(_ROWS)
            layer = ops.prepare_attention(spec, ops.new_cache(CacheShape(1, 1, dim), 2 * blocks), 0)
            positions = indices([at for count in counts for at in range(count)], ops.device)
            starts = indices([0, *accumulate(counts)], ops.device)
            table = indices(range(len(counts) * blocks), ops.device).view(len(counts), -1)
            batch = FlatBatch(positions, positions, starts, table)
            return ops.attention(qkv[: sum(counts)].to(ops.device), layer, batch)

        name, both = "an encoder's attention", attend(self._ops, 5, _ROWS - 5)
        self._compare(name, both, attend(self._reference, 5, _ROWS - 5))
        self._same(name, attend(self._ops, 5), both[:5])

    def experts(self, gated: Matrix) -> None:
        """Takes a matrix in the format of the model's experts."""
        (columns, inputs), spec = gated.shape, ExpertsSpec(2, Activation.SILU)
        x, scores = self.random(_ROWS, inputs), self.random(_ROWS, 3)
        downs = [self.random(inputs, columns // 2) for _ in range(3)]

        def mixed(ops: AnyOps, rows: slice) -> Tensor:
            prepare = partial(ops.prepare_linear, precise=True)
            up = prepare([gated], gated=True)
            layer = ops.prepare_experts(spec, [(up, prepare([down])) for down in downs])
            return ops.experts(x[rows].to(ops.device), scores[rows].to(ops.device), layer)

        self._by_rows("experts", mixed)

    def attention(self, spec: AttentionSpec) -> None:
        """Settles the tiles for its shape. The chunk lies on both sides of the end of a split."""
        group, dim, name = spec.heads // spec.kv_heads, spec.head_dim, shape_of(spec)
        sinks = None if spec.sinks is None else self.random(group)
        spec = AttentionSpec(group, 1, dim, dim**-0.5, spec.window and 100, sinks=sinks)
        end = attention.SPLIT.value + _ROWS // 2
        qkv, blocks = self.random(end, (group + 2) * dim), range(blocks_for(end))[::-1]

        def attend(ops: AnyOps, *counts: int) -> Tensor:
            """The last tokens, in chunks of these lengths."""
            own = replace(spec, sinks=None if sinks is None else sinks.to(ops.device))
            layer = ops.prepare_attention(own, ops.new_cache(CacheShape(1, 1, dim), len(blocks)), 0)

            def batch(counts: Sequence[int]) -> FlatBatch:
                positions = indices(range(end - sum(counts), end), ops.device)
                starts = indices([0, *accumulate(counts)], ops.device)
                table = indices(blocks, ops.device).repeat(len(counts), 1)
                return FlatBatch(positions, positions, starts, table)

            placed = qkv.to(ops.device)
            ops.write_cache(placed[:, group * dim :], layer, batch([end]))
            return ops.attention(placed[-sum(counts) :], layer, batch(counts))

        def ours(wide: int, splits: bool, *counts: int) -> Tensor:
            self._tiling.attention[name] = AttentionTiles(wide, splits)
            self._compare(name, result := attend(self._ops, *counts), expected[-sum(counts) :])
            return result

        def wide_agrees(rows: int) -> bool:
            try:
                return self._agrees(
                    f"tiles of {rows} rows for {name}", ours(rows, False, _ROWS), plain
                )
            except TooLargeError:
                return False

        expected = attend(self._reference, _ROWS)
        plain = ours(0, False, _ROWS)
        self._same(name, ours(0, False, 1, 2, 1), plain[-4:])
        splits = self._agrees(f"split keys for {name}", ours(0, True, 1, 2, 1), plain[-4:])
        wide = next(filter(wide_agrees, attention.wide_tiles(spec, self._ops.dtype)), 0)
        self._tiling.attention[name] = AttentionTiles(wide, splits)

    def state(self, spec: StateSpec) -> None:
        """Whole, and then in steps of which one is logged and redone."""
        if isinstance(spec, DeltaSpec):
            inputs = [self.random(6, len(spec.convolution.T)), self.random(6, 2 * spec.value_heads)]
        else:
            inputs = [self.random(6, spec.width)]

        def run(ops: AnyOps, steps: list[tuple[slice | None, Segment]]) -> Tensor:
            own = spec
            if isinstance(own, DeltaSpec):
                tensors = {
                    k: v.to(ops.device) for k, v in vars(own).items() if isinstance(v, Tensor)
                }
                own = replace(own, **tensors)  # type: ignore[arg-type]
            units = torch.zeros(2, spec.units, spec.unit_floats, device=ops.device)
            layer, outputs = ops.prepare_state(own, StateSlot(units, 0)), []
            operation: Any = ops.delta_net if isinstance(spec, DeltaSpec) else ops.delay
            for rows, segment in steps:
                given = [rows and each[rows].to(ops.device) for each in inputs]
                output = operation(*given, layer, segment_table([(0, segment)], 1).to(ops.device))
                outputs += [output] if rows else []
            return torch.cat(outputs)

        whole: list[tuple[slice | None, Segment]] = [(slice(6), Segment(6))]
        steps = [
            (slice(2), Segment(2, (), [0])),
            (slice(2, 5), Segment(3, [0], (), [1])),
            (None, Segment(3, [0], [0], [1])),
            (slice(5, 6), Segment(1, [0], [0])),
        ]
        self._compare(
            "recurrent layers", ours := run(self._ops, whole), run(self._reference, whole)
        )
        self._same("recurrent layers", run(self._ops, steps), ours)

    def random(self, *shape: int) -> Tensor:
        """Of values that the back end's type holds exactly."""
        return torch.randn(shape, generator=self._generator).to(self._ops.dtype).float()

    def _spread(self, inputs: int) -> Tensor:
        """Values of many sizes, so that any change in a sum's order or rounding shows."""
        sizes = 2 ** self.random(_ROWS, inputs).round()
        return self.random(_ROWS, inputs) * sizes

    def _by_rows(self, name: str, run: Callable[[AnyOps, slice], Tensor]) -> None:
        self._compare(name, ours := run(self._ops, slice(None)), run(self._reference, slice(None)))
        self._same(name, run(self._ops, _PICKED), ours[_PICKED])

    def _compare(self, name: str, ours: Tensor, expected: Tensor) -> None:
        if not expected.isfinite().all():
            return  # The weights are damaged, which warming up reports.
        error, size = (ours.cpu().float() - expected).abs().max(), expected.abs().max()
        if not error <= _TOLERANCES[self._ops.dtype] * size:
            raise self._wrong(name, f"an error of {error:.2g} in values up to {size:.2g}")

    def _wrong(self, name: str, result: str) -> WrongKernelError:
        return WrongKernelError(
            f"the GPU's kernel for {name} is wrong: it gives {result}, on {self._ops.family}. "
            "Try another GPU, driver or version of torch, or --device cpu"
        )

    def _same(self, name: str, alone: Tensor, together: Tensor) -> None:
        if not _same_bits(alone, together):
            _log.warning("Answers are not exact here: the bits of %s follow the batch", name)
            self.varying.append(name)

    def _agrees(self, name: str, result: Tensor, plain: Tensor) -> bool:
        if not (agrees := _same_bits(result, plain)):
            _log.warning("Not using %s, which round differently here", name)
        return agrees


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return a.nan_to_num().equal(b.nan_to_num())
