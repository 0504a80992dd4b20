"""The operations on the native kernels. Every build and thread count gives the same bits."""

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cpu import library, memory
from tokenloom_model.backends.cpu.bound import (
    Attention,
    Experts,
    Loras,
    Recurrent,
    Sums,
    address_of,
)
from tokenloom_model.backends.cpu.layers import Layers, Stack
from tokenloom_model.backends.cpu.replay import KernelsOnly, Recording, Replay
from tokenloom_model.backends.cpu.weights import LANES, Layer, Linear, round_up
from tokenloom_model.backends.mel import HOP, WINDOW, MelBank
from tokenloom_model.backends.ops import (
    AttentionSpec,
    CacheShape,
    ExpertsSpec,
    FlatBatch,
    Forward,
    Lora,
    Ops,
    StepLimits,
    TextModel,
)
from tokenloom_model.backends.penalties import pack_penalties
from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec, StateSlot, StateSpec
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Penalties, SamplingParams
from tokenloom_model.settings import CPU_PRECISIONS


class CpuOps(Ops[Layer, Attention]):
    """Use an instance from one thread at a time."""

    exact = speculates = keeps_16_bits = maps_exports = True

    def __init__(
        self,
        build: str,
        threads: int,
        precision: str = "float32",
        screen: bool = True,
        cache_type: torch.dtype = torch.float32,
    ):
        self.name = f"cpu-{build}"
        self._precision, self._cache_type = precision, cache_type
        self._kernels: Any = library.load(build)
        # Those instructions round the inputs too, so they give other bits than any other processor.
        rounds_inputs = precision == "bfloat16" and self._kernels.tl_multiplies_bfloat16()
        self.family = "cpu-bf16" if rounds_inputs else "cpu"
        self._screen = screen and not rounds_inputs
        self._drafting = False
        self._empty: Callable[..., Tensor] = torch.empty
        self._team = self._kernels.tl_start_team(threads)
        self._new_layers = partial(Layers, self._kernels, self._team, precision, rounds_inputs)
        self._layers = self._new_layers(widens=precision not in CPU_PRECISIONS)
        # At exit another thread may still be inside a kernel, so the team is left to the system.
        weakref.finalize(self, self._kernels.tl_stop_team, self._team).atexit = False

    @property
    def precision(self) -> str:
        return self._precision

    @property
    def cache_type(self) -> torch.dtype:
        return self._cache_type

    @property
    def widens(self) -> bool:
        return self._layers.widens

    def weight_bytes(self, values: int) -> int:
        return super().weight_bytes(values) if self.widens else self._layers.held_bytes

    @property
    def unrounded_bytes(self) -> int:
        return self._layers.rounding.bytes_to_come

    def new_runner(self, model: TextModel, blocks: int, limits: StepLimits) -> Runner:
        return PagedRunner(model, self, blocks)

    def prepare_linear(
        self,
        parts: Sequence[Matrix],
        bias: Tensor | None = None,
        gated: bool = False,
        precise: bool = False,
    ) -> Layer:
        return self._layers.prepare(parts, bias, gated, precise)

    def prepare_experts(self, spec: ExpertsSpec, experts: Sequence[tuple[Layer, Layer]]) -> Experts:
        return Experts(spec, experts)

    def prepare_loras(self, each: Sequence[Sequence[Lora]], gated: bool) -> Loras:
        return Loras(each, self._layers.zeros)

    def prepare_table(self, table: Layer) -> None:
        table.only_embeds = True

    def restore_linear(
        self, inputs: int, outputs: int, gated: bool, arrays: dict[str, Tensor]
    ) -> Layer:
        return self._layers.restore(inputs, outputs, gated, arrays)

    @contextlib.contextmanager
    def loading_draft_model(self) -> Iterator[None]:
        served, self._layers = self._layers, self._new_layers(widens=False)
        try:
            yield
        finally:
            self._layers = served

    def prepare_head(self, head: Layer, screened: bool = True) -> None:
        self._layers.rounding.mark_head(head)
        if screened and self._screen and isinstance(head, Linear) and head.holds_floats:
            self._layers.add_int8_copy(head)

    def take_outputs(self, layer: Layer, ids: Tensor) -> Layer:
        if isinstance(layer, Linear):
            return super().take_outputs(layer, ids)
        return self._layers.unrounded(self.embed(layer, ids))

    def prepare_draft(self, room: float = math.inf) -> None:
        self.draft_bits = self._layers.add_drafts(room)

    def round_layers(self, sample: Iterator[object]) -> Iterator[None]:
        while self.unrounded_bytes:
            # What the layers see must not depend on the cache that the worker was given.
            cache_type, self._cache_type = self._cache_type, torch.float32
            try:
                with self.drafting():
                    if next(sample, self) is self:
                        self._layers.rounding.round_unseen()
            finally:
                self._cache_type = cache_type
            yield
        self._layers.scratch.release()

    def compile(self, forward: Forward) -> Forward:
        return Replay(self._kernels, partial(self._record, forward))

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        self._drafting = bool(self.draft_bits)
        try:
            yield
        finally:
            self._drafting = False

    def _record(self, forward: Forward, recording: Recording, batch: FlatBatch) -> Tensor:
        kernels, self._kernels, self._empty = self._kernels, recording, recording.empty
        try:
            with KernelsOnly():
                return forward(batch)
        finally:
            self._kernels, self._empty = kernels, torch.empty

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        floats = BLOCK_SIZE * round_up(shape.head_dim, LANES)
        return memory.zeros(blocks, shape.layers, shape.kv_heads, 2, floats, dtype=self._cache_type)

    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Attention:
        return Attention(spec, self.layer_of(spec, cache, layer))

    def prepare_state(self, spec: StateSpec, slot: StateSlot) -> Recurrent[StateSpec]:
        return Recurrent(spec, slot)

    def embed(self, table: Layer, ids: Tensor) -> Tensor:
        if not table.address:
            return self._layers.rounding.rows_of(table, ids)
        count = ids.shape[0]
        out = self._empty(count, table.inputs)
        self._kernels.tl_embed(self._team, table.address, ids.data_ptr(), count, out.data_ptr())
        return out

    def add_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> None:
        self._kernels.tl_add_rows(
            self._team, x.data_ptr(), *x.shape, table.data_ptr(), ids.data_ptr()
        )

    def add(self, x: Tensor, y: Tensor) -> None:
        self._kernels.tl_add(self._team, x.data_ptr(), *x.shape, y.data_ptr())

    def scale(self, x: Tensor, factor: float) -> None:
        self._kernels.tl_scale(self._team, x.data_ptr(), *x.shape, factor)

    def multiply(self, x: Tensor, y: Tensor, activation: Activation = Activation.IDENTITY) -> None:
        self._kernels.tl_multiply(
            self._team, x.data_ptr(), *x.shape, y.data_ptr(), y.shape[1], activation
        )

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._kernels.tl_soft_cap(self._team, x.data_ptr(), *x.shape, cap)

    def take_parts(self, x: Tensor, parts: Tensor, size: int) -> Tensor:
        out = self._empty(x.shape[0], len(parts) * size)
        self._kernels.tl_take_parts(
            self._team, x.data_ptr(), *x.shape, parts.data_ptr(), len(parts), size, out.data_ptr()
        )
        return out

    def join(self, *parts: Tensor) -> Tensor:
        out, first = self._empty(parts[0].shape[0], sum(part.shape[1] for part in parts)), 0
        for part in parts:
            self._kernels.tl_put_columns(
                self._team, part.data_ptr(), *part.shape, out.data_ptr(), first, out.shape[1]
            )
            first += part.shape[1]
        return out

    def take_rows(self, x: Tensor, ids: Tensor) -> Tensor:
        out = self._empty(rows := ids.shape[0], x.shape[1])
        self._kernels.tl_take_rows(
            self._team, x.data_ptr(), x.shape[1], ids.data_ptr(), rows, out.data_ptr()
        )
        return out

    def mel_decades(self, signal: Tensor, bank: MelBank) -> Tensor:
        frames = (signal.shape[0] - WINDOW) // HOP + 1
        out = torch.empty(frames, bank.bins.shape[1])
        tables = bank.cos, bank.sin, bank.bins, bank.weights
        self._kernels.tl_mel_decades(
            *(self._team, *(table.data_ptr() for table in tables), *bank.bins.shape),
            *(signal.data_ptr(), frames, out.data_ptr()),
        )
        return out

    def head(self, x: Tensor, layer: Layer, best: Sequence[int] | None = None) -> Tensor:
        screens = self._screen and layer.copy_address not in (0, layer.address)
        if best is None or self._drafting or not screens:
            return self.linear(x, layer)
        rows = x.shape[0]
        assert len(best) == rows
        assert min(best) > 0
        out = torch.empty(rows, layer.outputs)
        self._kernels.tl_screened_head(
            *(self._team, layer.address, layer.copy_address, x.data_ptr(), rows),
            *((ctypes.c_int32 * rows)(*best), out.data_ptr()),
        )
        return out

    def linear(
        self,
        x: Tensor,
        layer: Layer,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        if isinstance(layer, Stack):
            return self._stacked(x, layer, activation, residual)
        address, rows = self._address_for(x, layer), x.shape[0]
        out = self._empty(rows, layer.outputs)
        self._kernels.tl_linear(
            self._team,
            address,
            x.data_ptr(),
            rows,
            activation,
            address_of(residual),
            out.data_ptr(),
        )
        return out

    def _address_for(self, x: Tensor, layer: Layer) -> int:
        if self._drafting and layer.draft:
            layer = layer.draft
        if not layer.address:
            self._layers.rounding.round(layer, x)
        return (self._drafting and layer.copy_address) or layer.address

    def adapted_linear(
        self,
        x: Tensor,
        layer: Layer,
        loras: Loras,
        adapters: Tensor,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        rows, plain = x.shape[0], activation == Activation.IDENTITY and not layer.gated
        if not layer.gated:
            y, sums = self.linear(x, layer, residual=residual if plain else None), Sums.UNGATED
        elif isinstance(layer, Stack):
            y, sums = self.join(*(self.linear(x, part) for part in layer.parts)), Sums.GATED_HALVES
        else:
            y, sums = self._empty(rows, layer.rows), Sums.GATED_PANELS
            self._kernels.tl_ungated_linear(
                self._team, self._address_for(x, layer), x.data_ptr(), rows, y.data_ptr()
            )
        self._kernels.tl_add_loras(
            *(self._team, loras.address, x.data_ptr(), rows),
            *(adapters.data_ptr(), sums, y.shape[1], y.data_ptr()),
        )
        if plain:
            return y
        out = self._empty(rows, layer.outputs)
        self._kernels.tl_activate(
            self._team, y.data_ptr(), *y.shape, sums, layer.outputs, activation, out.data_ptr()
        )
        if residual is not None:
            self.add(out, residual)
        return out

    def _stacked(
        self, x: Tensor, layer: Stack, activation: Activation, residual: Tensor | None
    ) -> Tensor:
        if layer.gated:
            out = self.linear(x, layer.parts[0], activation)
            self.multiply(out, self.linear(x, layer.parts[1]))
        else:
            out = self.join(*(self.linear(x, part, activation) for part in layer.parts))
        if residual is not None:
            self.add(out, residual)
        return out

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts, residual: Tensor | None = None
    ) -> Tensor:
        # Few of a sample's tokens go to any one expert, so each is rounded for all of them.
        for up, down in layer.each if layer.waits else ():
            self.linear(self.linear(x, up, layer.spec.activation), down)
        out = self._empty(*x.shape)
        self._kernels.tl_experts(
            *(self._team, layer.address, x.data_ptr(), x.shape[0]),
            *(scores.data_ptr(), address_of(residual), out.data_ptr()),
        )
        return out

    def delta_net(
        self,
        qkv: Tensor | None,
        gates: Tensor | None,
        layer: Recurrent[DeltaSpec],
        segments: Tensor,
    ) -> Tensor:
        spec = layer.spec
        out = self._empty(0 if qkv is None else qkv.shape[0], spec.value_heads * spec.value_dim)
        self._kernels.tl_delta_net(
            *(self._team, layer.address, segments.data_ptr(), *segments.shape),
            *map(address_of, (qkv, gates, None if qkv is None else out)),
        )
        return out

    def delay(self, x: Tensor | None, layer: Recurrent[DelaySpec], segments: Tensor) -> Tensor:
        spec = layer.spec
        out = self._empty(0 if x is None else x.shape[0], spec.width)
        self._kernels.tl_delay(
            *(self._team, layer.address, segments.data_ptr(), *segments.shape),
            *(spec.width, spec.piece, address_of(x), address_of(None if x is None else out)),
        )
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._empty(*x.shape)
        self._kernels.tl_layer_norm(
            *(self._team, x.data_ptr(), *x.shape),
            *(weight.data_ptr(), bias.data_ptr(), eps, out.data_ptr()),
        )
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._empty(*x.shape)
        self._kernels.tl_rms_norm(
            self._team, x.data_ptr(), *x.shape, weight.data_ptr(), eps, out.data_ptr()
        )
        return out

    def head_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        self._kernels.tl_head_norm(
            self._team, qkv.data_ptr(), *qkv.shape, *weights.shape, weights.data_ptr(), eps
        )

    def rotary(
        self, qkv: Tensor, heads: int, head_dim: int, rows: Tensor, table: Tensor, gap: int = 0
    ) -> None:
        self._kernels.tl_rotary(
            *(self._team, qkv.data_ptr(), *qkv.shape),
            *(heads, head_dim, table.shape[1], gap or table.shape[1] // 2),
            *(rows.data_ptr(), table.data_ptr()),
        )

    def attention(self, qkv: Tensor, layer: Attention, batch: FlatBatch) -> Tensor:
        out = self._empty(qkv.shape[0], layer.outputs)
        self._kernels.tl_attention(
            *(self._team, layer.address, qkv.data_ptr()),
            *(batch.positions.data_ptr(), batch.starts.data_ptr()),
            *(batch.block_table.data_ptr(), *batch.block_table.shape, out.data_ptr()),
        )
        return out

    def write_cache(self, kv: Tensor, layer: Attention, batch: FlatBatch) -> None:
        self._kernels.tl_write_cache(
            *(self._team, layer.address, kv.data_ptr()),
            *(batch.positions.data_ptr(), batch.starts.data_ptr()),
            *(batch.block_table.data_ptr(), *batch.block_table.shape),
        )

    def full_attention(
        self, queries: Tensor, layer: Attention, batch: FlatBatch, length: int
    ) -> Tensor:
        out = torch.empty_like(queries)
        self._kernels.tl_full_attention(
            *(self._team, layer.address, queries.data_ptr(), batch.starts.data_ptr()),
            *(batch.block_table.data_ptr(), *batch.block_table.shape, length, out.data_ptr()),
        )
        return out

    def attention_weights(
        self, queries: Tensor, layer: Attention, head: int, blocks: Tensor, length: int
    ) -> Tensor:
        out = torch.empty(rows := queries.shape[0], length)
        self._kernels.tl_attention_weights(
            *(self._team, layer.address, head, blocks.data_ptr(), length),
            *(queries.data_ptr(), rows, out.data_ptr()),
        )
        return out

    def add_standardised(self, total: Tensor, weights: Tensor, median_width: int) -> None:
        self._kernels.tl_add_standardised(
            *(self._team, total.data_ptr(), *total.shape),
            *(weights.data_ptr(), weights.shape[1], median_width),
        )

    def penalise(
        self, scores: Tensor, penalties: Sequence[Penalties | None], positions: Sequence[int]
    ) -> None:
        def packed(own: Penalties, position: int) -> bytes:
            address, length = own.history.buffer_info() if own.history else (0, 0)
            return library.HISTORY_STRUCT.pack(address, min(length, position)) + pack_penalties(own)

        rows = [own and packed(own, at) for own, at in zip(penalties, positions, strict=True)]
        assert len(rows) == len(scores)
        addresses = (ctypes.c_char_p * len(rows))(*rows)
        self._kernels.tl_penalise(self._team, scores.data_ptr(), *scores.shape, addresses)

    def mask(self, scores: Tensor, masks: Sequence[bytes | None]) -> None:
        rows, size = scores.shape
        assert len(masks) == rows
        assert all(mask is None or len(mask) * 8 >= round_up(size, 32) for mask in masks)
        addresses = (ctypes.c_char_p * rows)(*masks)
        self._kernels.tl_mask(self._team, scores.data_ptr(), rows, size, addresses)

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._kernels.tl_log_softmax(self._team, logits.data_ptr(), *logits.shape, out.data_ptr())
        return out

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        rows, size = values.shape
        k = min(k, size)
        ids, best = torch.empty(rows, k, dtype=torch.int32), torch.empty(rows, k)
        self._kernels.tl_top_k(
            self._team, values.data_ptr(), rows, size, k, ids.data_ptr(), best.data_ptr()
        )
        return ids, best

    def sample(self, logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
        assert len(draws) == logits.shape[0]
        packed = b"".join(library.SAMPLING_STRUCT.pack(*draw) for draw in draws)
        out = torch.empty(len(draws), dtype=torch.int32)
        self._kernels.tl_sample(
            self._team, logits.data_ptr(), *logits.shape, packed, out.data_ptr()
        )
        return out
