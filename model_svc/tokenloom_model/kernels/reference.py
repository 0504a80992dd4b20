"""The operations in plain torch: the specification, and the fall-back without a compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.kernels.ops import Activation, AttentionSpec, CacheShape, FlatBatch, Ops
from tokenloom_model.kernels.reference_sampling import draw_token
from tokenloom_model.scheduling.blocks import BLOCK_SIZE
from tokenloom_model.scheduling.queries import Draw

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.GELU: functional.gelu,
    Activation.SILU: functional.silu,
    Activation.RELU: functional.relu,
}


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    cache: Tensor  # [blocks, BLOCK_SIZE, keys and values, kv_heads, head_dim]


class ReferenceOps(Ops[Linear, Attention]):
    name = "reference"
    family = "reference"
    exact = False  # Torch picks the order of a sum by the shape of the batch.

    def prepare_linear(
        self, weight: Tensor, bias: Tensor | None = None, gated: bool = False
    ) -> Linear:
        return Linear(weight.clone(memory_format=torch.contiguous_format), bias, gated)

    def block_bytes(self, shape: CacheShape) -> int:
        return self.new_cache(shape, 1).nbytes

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        return torch.empty(blocks, shape.layers, BLOCK_SIZE, 2, shape.kv_heads, shape.head_dim)

    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Attention:
        return Attention(spec, cache[:, layer])

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        return table.weight[ids]

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = functional.linear(x, layer.weight, layer.bias)
        if layer.gated:
            gate, value = y.chunk(2, dim=1)
            y = _ACTIVATIONS[activation](gate) * value
        else:
            y = _ACTIVATIONS[activation](y)
        return y if residual is None else y + residual

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def head_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = qkv[:, : weights.numel()].view(-1, *weights.shape)  # [tokens, heads, head_dim]
        heads.copy_(self.rms_norm(heads, weights, eps))

    def rotary(self, qkv: Tensor, heads: int, positions: Tensor, table: Tensor) -> None:
        x = qkv.view(len(qkv), -1, table.shape[1])[:, :heads]  # [tokens, heads, head_dim]
        cos, sin = table[positions].unsqueeze(1).chunk(2, dim=2)
        a, b = x.chunk(2, dim=2)
        x.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))

    def attention(self, qkv: Tensor, layer: Attention, batch: FlatBatch) -> Tensor:
        spec = layer.spec
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries = heads[:, : spec.heads]
        pairs = heads[:, spec.heads :].reshape(-1, 2, spec.kv_heads, spec.head_dim)
        spans = [slice(start, end) for start, end in pairwise(batch.starts.tolist())]
        for span, blocks in zip(spans, batch.block_table, strict=True):
            positions = batch.positions[span]
            layer.cache[blocks[positions // BLOCK_SIZE], positions % BLOCK_SIZE] = pairs[span]

        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for span, blocks in zip(spans, batch.block_table, strict=True):
            positions = batch.positions[span]
            past = torch.arange(int(positions[-1]) + 1, device=qkv.device)
            cached = layer.cache[blocks[past // BLOCK_SIZE], past % BLOCK_SIZE]
            keys, values = cached.repeat_interleave(spec.heads // spec.kv_heads, dim=2).unbind(1)
            age = positions[:, None] - past  # [queries, past]
            hidden = (age < 0) | (age >= (spec.window or len(past)))
            scores = torch.einsum("qhd,khd->hqk", queries[span], keys) * spec.scale
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[span] = torch.einsum("hqk,khd->qhd", weights, values)
        return out.flatten(1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values = values.masked_fill(values.isnan(), -torch.inf)
        best, ids = values.sort(dim=1, descending=True, stable=True)
        return ids[:, :k].int(), best[:, :k]

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        tokens = [draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)
