"""The operations on the native kernels. Every build and thread count gives the same bits."""

import ctypes
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.kernels.cpu import library, memory
from tokenloom_model.kernels.ops import Activation, AttentionSpec, CacheShape, FlatBatch, Ops
from tokenloom_model.scheduling.blocks import BLOCK_SIZE
from tokenloom_model.scheduling.queries import Draw

_PANEL = 32  # kPanel in linear.h
_LANES = 16  # kLanes in simd.h


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _pair_gates(rows: Tensor) -> Tensor:
    """Reorders [gates; values] so that each panel has 16 gates and then their 16 values."""
    halves = rows.reshape(2, len(rows) // 2, -1)
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % _LANES))
    return halves.reshape(2, -1, _LANES, halves.shape[2]).transpose(0, 1).flatten(0, 2)


class Linear:
    """A weight packed into panels of 32 outputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool, arena: memory.Arena):
        self.outputs = len(weight) // 2 if gated else len(weight)
        inputs = weight.shape[1]
        if gated:
            weight = _pair_gates(weight)
            bias = None if bias is None else _pair_gates(bias).flatten()
        whole, rest = divmod(len(weight), _PANEL)
        self._panels = arena.zeros(whole + bool(rest), _round_up(inputs, _LANES), _PANEL)
        columns = self._panels[:, :inputs].transpose(1, 2)  # [panels, _PANEL, inputs]
        columns[:whole] = weight[: whole * _PANEL].view(whole, _PANEL, inputs)
        columns[whole:, :rest] = weight[whole * _PANEL :]
        self._bias = None if bias is None else functional.pad(bias, (0, -len(bias) % _PANEL))
        bias_address = None if self._bias is None else self._bias.data_ptr()
        self._struct = library.LinearStruct(
            self._panels.data_ptr(), bias_address, inputs, self.outputs, gated
        )
        self.inputs = inputs
        self.address = ctypes.addressof(self._struct)


class Attention:
    def __init__(self, spec: AttentionSpec, cache: Tensor):
        self._cache = cache
        self._struct = library.AttentionStruct(
            *(cache.data_ptr(), cache.stride(0)),
            *(spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.scale),
        )
        self.outputs = spec.heads * spec.head_dim
        self.address = ctypes.addressof(self._struct)


class CpuOps(Ops[Linear, Attention]):
    """Use an instance from one thread at a time."""

    family = "cpu"
    exact = True

    def __init__(self, build: str, threads: int):
        self.name = f"cpu-{build}"
        self._kernels = library.load(build)
        self._team = self._kernels.tl_start_team(threads)
        self._arena = memory.Arena()
        # At exit another thread may still be inside a kernel, so the team is left to the system.
        weakref.finalize(self, self._kernels.tl_stop_team, self._team).atexit = False

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False
    ) -> Linear:
        return Linear(weight, bias, gated, self._arena)

    def block_bytes(self, shape: CacheShape) -> int:
        return self.new_cache(shape, 1).nbytes

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        floats = BLOCK_SIZE * _round_up(shape.head_dim, _LANES)
        return memory.zeros(blocks, shape.layers, shape.kv_heads, 2, floats)

    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Attention:
        return Attention(spec, cache[:, layer])

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        count = ids.shape[0]
        out = torch.empty(count, table.inputs)
        self._kernels.tl_embed(self._team, table.address, ids.data_ptr(), count, out.data_ptr())
        return out

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        rows = x.shape[0]
        out = torch.empty(rows, layer.outputs)
        added = None if residual is None else residual.data_ptr()
        self._kernels.tl_linear(
            self._team, layer.address, x.data_ptr(), rows, activation, added, out.data_ptr()
        )
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self._kernels.tl_layer_norm(
            *(self._team, x.data_ptr(), *x.shape),
            *(weight.data_ptr(), bias.data_ptr(), eps, out.data_ptr()),
        )
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        self._kernels.tl_rms_norm(
            self._team, x.data_ptr(), *x.shape, weight.data_ptr(), eps, out.data_ptr()
        )
        return out

    def head_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        self._kernels.tl_head_norm(
            self._team, qkv.data_ptr(), *qkv.shape, *weights.shape, weights.data_ptr(), eps
        )

    def rotary(self, qkv: Tensor, heads: int, positions: Tensor, table: Tensor) -> None:
        self._kernels.tl_rotary(
            *(self._team, qkv.data_ptr(), *qkv.shape),
            *(heads, table.shape[1], positions.data_ptr(), table.data_ptr()),
        )

    def attention(self, qkv: Tensor, layer: Attention, batch: FlatBatch) -> Tensor:
        out = torch.empty(qkv.shape[0], layer.outputs)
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

    def mask(self, scores: Tensor, masks: Sequence[bytes | None]) -> None:
        rows, size = scores.shape
        assert len(masks) == rows
        assert all(mask is None or len(mask) * 8 >= _round_up(size, 32) for mask in masks)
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

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        assert len(draws) == logits.shape[0]
        packed = b"".join(library.DRAW_STRUCT.pack(*draw) for draw in draws)
        out = torch.empty(len(draws), dtype=torch.int32)
        self._kernels.tl_sample(
            self._team, logits.data_ptr(), *logits.shape, packed, out.data_ptr()
        )
        return out
