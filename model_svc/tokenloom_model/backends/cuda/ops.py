"""The operations on Triton kernels. GPUs of one architecture give the same bits."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import cache as paged
from tokenloom_model.backends.cuda import edits, linear, memory, norms, sampling
from tokenloom_model.backends.cuda import logits as rowwise
from tokenloom_model.backends.cuda.attention import attend
from tokenloom_model.backends.cuda.cache import Attention
from tokenloom_model.backends.cuda.delta_net import delta_net
from tokenloom_model.backends.cuda.experts import Experts, experts
from tokenloom_model.backends.cuda.launch import INTERPRETED
from tokenloom_model.backends.cuda.layers import Layers
from tokenloom_model.backends.cuda.linear import Linear
from tokenloom_model.backends.cuda.lora import Loras, add_loras
from tokenloom_model.backends.cuda.penalties import penalise_rows
from tokenloom_model.backends.cuda.runner.runner import StaticRunner
from tokenloom_model.backends.cuda.self_check import SelfCheck
from tokenloom_model.backends.cuda.states import delay
from tokenloom_model.backends.cuda.tiling import TILES, Tiling, choose_tile
from tokenloom_model.backends.ops import (
    AttentionSpec,
    CacheShape,
    ExpertsSpec,
    FlatBatch,
    Lora,
    Ops,
    StepLimits,
    TextModel,
)
from tokenloom_model.backends.quantised import Matrix, dense
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec, StateSlot, StateSpec
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Edits, Penalties, SamplingParams

_log = logging.getLogger(__name__)
_NUMERICS = 2  # Raise it when a kernel's bits change, so that fingerprints do.


class CudaOps(Ops[Linear, Attention]):
    """The device is the CPU under Triton's interpreter."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cublas: bool = False, rounds_to: str = ""
    ):
        """`rounds_to` is int8 or int4 if float layers are to be rounded."""
        self.device, self.dtype, self._cublas, self._rounds_to = device, dtype, cublas, rounds_to
        self._layers = Layers(device, dtype, rounds_to)
        self._has_adapters = False
        self._seen: set[tuple[object, ...]] = set()
        # The interpreter's cost is by the program, so it takes the largest tile.
        architecture, self.tiling = "interpreted", Tiling(1, TILES[-1:])
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Triton launches on the thread's current device.
            gpu = torch.cuda.get_device_properties(device)
            architecture, self.tiling = (
                f"sm{gpu.major}{gpu.minor}",
                Tiling(gpu.multi_processor_count),
            )
        self.name = f"cuda-{architecture}-cublas" if cublas else f"cuda-{architecture}"
        self.family = f"{self.name}-v{_NUMERICS}-triton-{triton.__version__}"
        self.family += f"-{super().precision}" if rounds_to else ""
        self.exact = self.speculates = not cublas
        self._check = SelfCheck(self, self.tiling)
        if device.type == "cuda":
            self.check_basics()

    @property
    def precision(self) -> str:
        return self._rounds_to or super().precision

    @property
    def widens(self) -> bool:
        return self._cublas

    def weight_bytes(self, values: int) -> int:
        return super().weight_bytes(values) - self._layers.saved_bytes

    def loading_draft_model(self) -> AbstractContextManager[None]:
        self._layers.saved_bytes = 0
        return nullcontext()

    def check_basics(self) -> None:
        with self._checking() as check:
            check.basics()

    def check_layers(self, attention: Sequence[AttentionSpec], states: Sequence[StateSpec]) -> None:
        if self.device.type == "cuda":  # The interpreter would take minutes.
            self.check_kernels(attention, states)

    def check_kernels(
        self, attention: Sequence[AttentionSpec], states: Sequence[StateSpec]
    ) -> None:
        with self._checking() as check:
            check.formats(self._layers)
            check.layers(attention, states)
            if self._rounds_to:
                check.rotation()
            if self._has_adapters:
                check.adapters()
        _log.info("The kernels passed their check. %s", "; ".join(self.tiling.describe()))

    @contextmanager
    def _checking(self) -> Iterator[SelfCheck]:
        saved = self._layers.saved_bytes
        yield self._check
        self._layers.saved_bytes = saved
        if self._check.varying and self.exact:
            self.exact = self.speculates = False
            self.family += "-inexact"

    def available_memory(self) -> int:
        on_gpu = self.device.type == "cuda"
        return memory.free_bytes(self.device) if on_gpu else super().available_memory()

    def memory_for_cache(self, trial: Callable[[], object]) -> int:
        on_gpu = self.device.type == "cuda"
        return memory.free_at_peak(self.device, trial) if on_gpu else self.available_memory()

    def new_runner(self, model: TextModel, blocks: int, limits: StepLimits) -> Runner:
        return StaticRunner(model, self.device, blocks, limits, self.speculates and not model.hears)

    def prepare_linear(
        self,
        parts: Sequence[Matrix],
        bias: Tensor | None = None,
        gated: bool = False,
        precise: bool = False,
    ) -> Linear:
        parts = list(map(dense, parts)) if self.widens else parts
        return self._layers.prepare(parts, bias, gated, precise)

    def prepare_head(self, head: Linear, screened: bool = True) -> None:
        self._layers.rounding.mark_head(head)

    def take_outputs(self, layer: Linear, ids: Tensor) -> Linear:
        return self.prepare_linear([self.embed(layer, ids)], precise=True)

    def round_layers(self, sample: Iterator[object]) -> Iterator[None]:
        if waiting := self._layers.rounding.waiting:
            yield from (None for _ in sample)
            for layer in list(waiting):
                self._round_if_waiting(layer, None)

    def _round_if_waiting(self, layer: Linear, x: Tensor | None) -> None:
        if not layer.parts:
            self._layers.round(layer, x)
            if self.device.type == "cuda":  # Later layers are rounded by this one's results.
                with self._checking() as check:
                    check.formats(self._layers)

    def prepare_experts(
        self, spec: ExpertsSpec, experts: Sequence[tuple[Linear, Linear]]
    ) -> Experts:
        return Experts(spec, *map(self._layers.stack, zip(*experts, strict=True)))

    def prepare_loras(self, each: Sequence[Sequence[Lora]], gated: bool) -> Loras:
        self._has_adapters = True
        return Loras(each, gated, self.device, self.dtype)

    def block_bytes(self, shape: CacheShape) -> int:
        return math.prod(paged.block_shape(shape)) * self.dtype.itemsize

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        return torch.empty(blocks, *paged.block_shape(shape), dtype=self.dtype, device=self.device)

    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Attention:
        return Attention(spec, self.layer_of(spec, cache, layer))

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        return (
            linear.embed(table, ids) if table.parts else self._layers.rounding.rows_of(table, ids)
        )

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        self._round_if_waiting(layer, x)
        if len(layer.parts) > 1:
            products = [self.linear(x, each) for each in layer.each()]
            return linear.finish(products, layer, activation, residual)
        if self._cublas:
            return linear.linear(x, layer, activation, residual, None)
        tiles = self.tiling.for_linear(part := layer.parts[0])
        tile = choose_tile(tiles, len(x), layer.columns, self.tiling.processors)
        form = part.rows.shape, part.coding, layer.bias is None, layer.gated
        if len(x) and self._is_new(*form, activation, residual is None):
            for other in set(tiles) - {tile}:
                linear.linear(x, layer, activation, residual, other)
        return linear.linear(x, layer, activation, residual, tile)

    def adapted_linear(
        self,
        x: Tensor,
        layer: Linear,
        loras: Loras,
        adapters: Tensor,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        if activation == Activation.IDENTITY and not layer.gated:
            add_loras(y := self.linear(x, layer, residual=residual), x, loras, adapters)
            return y
        self._round_if_waiting(layer, x)
        y = self.linear(x, replace(layer, bias=None, gated=False))
        y = linear.in_order(y, layer.gated, 1) if len(layer.parts) > 1 else y
        add_loras(y, x, loras, adapters)
        return linear.from_product(y, layer, activation, residual)

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts, residual: Tensor | None = None
    ) -> Tensor:
        return experts(x, scores, layer, residual, self._round_if_waiting)

    def delta_net(
        self,
        qkv: Tensor | None,
        gates: Tensor | None,
        layer: tuple[DeltaSpec, StateSlot],
        segments: Tensor,
    ) -> Tensor:
        return delta_net(qkv, gates, *layer, segments)

    def delay(
        self, x: Tensor | None, layer: tuple[DelaySpec, StateSlot], segments: Tensor
    ) -> Tensor:
        return delay(x, *layer, segments)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return norms.norm(x, weight, bias, eps, torch.empty_like(x, dtype=self.dtype))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norms.norm(x, weight, None, eps, torch.empty_like(x, dtype=self.dtype))

    def head_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        norms.norm(qkv, weights, None, eps, qkv)

    def rotary(
        self, qkv: Tensor, heads: int, head_dim: int, rows: Tensor, table: Tensor, gap: int = 0
    ) -> None:
        norms.rotary(qkv, heads, head_dim, rows, table, gap)

    def attention(self, qkv: Tensor, layer: Attention, batch: FlatBatch) -> Tensor:
        if not layer.spec.borrows:
            paged.write(qkv[:, layer.spec.heads * layer.spec.head_dim :], layer, batch)
        ways = self.tiling.for_attention(layer.spec, self.dtype)
        return attend(qkv, layer, batch, ways, self.tiling.processors)

    def write_cache(self, kv: Tensor, layer: Attention, batch: FlatBatch) -> None:
        paged.write(kv, layer, batch)

    def full_attention(
        self, queries: Tensor, layer: Attention, batch: FlatBatch, length: int
    ) -> Tensor:
        ways = self.tiling.for_attention(layer.spec, self.dtype)
        run = partial(attend, queries, layer, batch, ways, self.tiling.processors, length)
        if not INTERPRETED and self._is_new(queries.stride(0), layer.cache.stride(0), length):
            run(few_tokens=0)
            run(few_tokens=len(queries))
        return run()

    def attention_weights(
        self, queries: Tensor, layer: Attention, head: int, blocks: Tensor, length: int
    ) -> Tensor:
        spec = layer.spec
        keys = layer.cache[blocks, head * spec.kv_heads // spec.heads].flatten(0, 1)
        scores = self.linear(
            queries.to(self.dtype), self.prepare_linear([keys[:length]], precise=True)
        )
        return self.log_softmax(scores.mul_(spec.scale)).exp_()

    def penalise(
        self, scores: Tensor, penalties: Sequence[Penalties | None], positions: Sequence[int]
    ) -> None:
        penalise_rows(scores, penalties, positions)

    def mask(self, scores: Tensor, masks: Sequence[bytes | None]) -> None:
        packed = [edits.pack(Edits(mask=mask), scores.shape[1]) for mask in masks]
        words = np.frombuffer(bytearray(4) + b"".join(packed), np.int32)  # No edits may lie at 0.
        sizes = np.array([len(each) // 4 for each in packed], np.int32)
        offsets = (1 + sizes.cumsum(dtype=np.int32) - sizes) * (sizes > 0)
        edits.edit(scores, *(torch.from_numpy(each).to(self.device) for each in (offsets, words)))

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        rowwise.log_softmax(logits, out, self._each(len(logits), 1))
        return out

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        rows, k = len(values), min(k, values.shape[1])
        places, entries = self._entries(rows, k)
        rowwise.top_k(values, self._each(rows, k), places, entries)
        return entries[..., 0].contiguous(), entries[..., 1].contiguous().view(torch.float32)

    def sample(self, logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
        assert len(draws) == len(logits)
        packed = torch.from_numpy(sampling.pack_draws(draws)).to(self.device)
        places, entries = self._entries(len(draws), 1)
        sampling.sample(logits, packed, self._each(len(draws), 1), places, entries)
        return entries[:, 0, 0].contiguous()

    def _is_new(self, *kind: object) -> bool:
        """A new kind of layer is run in every tile, so that no later batch waits for a compiler."""
        is_new = kind not in self._seen
        self._seen.add(kind)
        return is_new

    def _each(self, rows: int, value: int) -> Tensor:
        return torch.full((rows,), value, dtype=torch.int32, device=self.device)

    def _entries(self, rows: int, each: int) -> tuple[Tensor, Tensor]:
        places = torch.arange(rows, dtype=torch.int32, device=self.device) * each
        return places, places.new_empty((rows, each, rowwise.ENTRY.value))
