"""The operations on Triton kernels. GPUs of one architecture give the same bits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import cache as paged
from tokenloom_model.backends.cuda import edits, linear, memory, norms, sampling, tiling
from tokenloom_model.backends.cuda import logits as rowwise
from tokenloom_model.backends.cuda.attention import attend
from tokenloom_model.backends.cuda.cache import Attention
from tokenloom_model.backends.cuda.delta_net import delta_net
from tokenloom_model.backends.cuda.experts import Experts, experts
from tokenloom_model.backends.cuda.linear import Linear
from tokenloom_model.backends.cuda.runner.runner import StaticRunner
from tokenloom_model.backends.ops import (
    AttentionSpec,
    CacheShape,
    ExpertsSpec,
    FlatBatch,
    Ops,
    StepLimits,
    TextModel,
)
from tokenloom_model.backends.quantised import Matrix, dense
from tokenloom_model.backends.recurrent import DeltaSpec, StateSlot
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Edits, SamplingParams


class CudaOps(Ops[Linear, Attention]):
    """The device is the CPU under Triton's interpreter."""

    def __init__(self, device: torch.device, dtype: torch.dtype, cublas: bool = False):
        self.device, self.dtype, self.exact = device, dtype, not cublas
        self._seen: set[tuple[object, ...]] = set()
        # The interpreter's cost is by the program, so it takes the largest tile.
        architecture, self._processors, self.tiles = "interpreted", 1, [tiling.TILES[-1]]
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Triton launches on the thread's current device.
            gpu = torch.cuda.get_device_properties(device)
            architecture, self._processors = f"sm{gpu.major}{gpu.minor}", gpu.multi_processor_count
            self.tiles = tiling.agreeing_tiles(device, dtype)
        self.name = f"cuda-{architecture}-cublas" if cublas else f"cuda-{architecture}"
        self.family = f"{self.name}-triton-{triton.__version__}"

    def available_memory(self) -> int:
        on_gpu = self.device.type == "cuda"
        return memory.free_bytes(self.device) if on_gpu else super().available_memory()

    def memory_for_cache(self, trial: Callable[[], object]) -> int:
        on_gpu = self.device.type == "cuda"
        return memory.free_at_peak(self.device, trial) if on_gpu else self.available_memory()

    def new_runner(self, model: TextModel, blocks: int, limits: StepLimits) -> Runner:
        return StaticRunner(model, self.device, blocks, limits)

    def prepare_linear(
        self,
        parts: Sequence[Matrix],
        bias: Tensor | None = None,
        gated: bool = False,
        precise: bool = False,
    ) -> Linear:
        return linear.pack(list(map(dense, parts)), bias, gated, self.device, self.dtype)

    def prepare_experts(
        self, spec: ExpertsSpec, experts: Sequence[tuple[Linear, Linear]]
    ) -> Experts:
        return Experts.of(spec, experts)

    def block_bytes(self, shape: CacheShape) -> int:
        return math.prod(paged.block_shape(shape)) * self.dtype.itemsize

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        return torch.empty(blocks, *paged.block_shape(shape), dtype=self.dtype, device=self.device)

    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Attention:
        return Attention(spec, self.layer_of(spec, cache, layer))

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        return linear.embed(table, ids)

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        if not self.exact:
            return linear.linear(x, layer, activation, residual, None)
        tile = tiling.choose_tile(self.tiles, len(x), len(layer.weight), self._processors)
        kind = (layer.weight.shape, layer.bias is None, layer.gated, activation, residual is None)
        if len(x) and kind not in self._seen:  # Now, so that no later batch waits for a compiler.
            self._seen.add(kind)
            for other in set(self.tiles) - {tile}:
                linear.linear(x, layer, activation, residual, other)
        return linear.linear(x, layer, activation, residual, tile)

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts, residual: Tensor | None = None
    ) -> Tensor:
        return experts(x, scores, layer, residual)

    def delta_net(
        self,
        qkv: Tensor | None,
        gates: Tensor | None,
        layer: tuple[DeltaSpec, StateSlot],
        segments: Tensor,
    ) -> Tensor:
        assert qkv is not None  # Only a back end that speculates has logs.
        assert gates is not None
        return delta_net(qkv, gates, *layer, segments)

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
        return attend(qkv, layer, batch)

    def write_cache(self, kv: Tensor, layer: Attention, batch: FlatBatch) -> None:
        paged.write(kv, layer, batch)

    def full_attention(
        self, queries: Tensor, layer: Attention, batch: FlatBatch, length: int
    ) -> Tensor:
        return attend(queries, layer, batch, length)

    def attention_weights(
        self, queries: Tensor, layer: Attention, head: int, blocks: Tensor, length: int
    ) -> Tensor:
        spec = layer.spec
        keys = layer.cache[blocks, head * spec.kv_heads // spec.heads].flatten(0, 1)
        scores = self.linear(queries.to(self.dtype), self.prepare_linear([keys[:length]]))
        return self.log_softmax(scores.mul_(spec.scale)).exp_()

    def mask(self, scores: Tensor, masks: Sequence[bytes | None]) -> None:
        packed = [edits.pack_edits(Edits(mask=mask)) for mask in masks]
        words = np.concatenate([np.zeros(1, np.int32), *packed])  # No edits may lie at 0.
        offsets = np.cumsum([1, *map(len, packed)], dtype=np.int32)[:-1]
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

    def _each(self, rows: int, value: int) -> Tensor:
        return torch.full((rows,), value, dtype=torch.int32, device=self.device)

    def _entries(self, rows: int, each: int) -> tuple[Tensor, Tensor]:
        places = torch.arange(rows, dtype=torch.int32, device=self.device) * each
        return places, places.new_empty((rows, each, rowwise.ENTRY.value))
