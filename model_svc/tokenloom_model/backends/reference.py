"""The operations in plain torch: the specification, and the fall-back without a compiler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends import reference_recurrent
from tokenloom_model.backends.activations import ACTIVATIONS, Activation, gated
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
from tokenloom_model.backends.penalties import penalise
from tokenloom_model.backends.quantised import Matrix, dense
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec, StateSlot
from tokenloom_model.backends.reference_sampling import draw_token
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.cache.table import NO_BLOCK
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Penalties, SamplingParams


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    cache: Tensor  # [blocks, BLOCK_SIZE, keys and values, kv_heads, head_dim]


Experts = tuple[ExpertsSpec, Sequence[tuple[Linear, Linear]]]
Loras = Sequence[Sequence[Lora]]


def _finish(y: Tensor, layer: Linear, activation: Activation, residual: Tensor | None) -> Tensor:
    if layer.gated:
        gate, value = y.chunk(2, dim=1)
        y = gated(gate, value, activation)
    else:
        y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


class ReferenceOps(Ops[Linear, Attention]):
    name = "reference"
    family = "reference"
    exact = False  # Torch picks the order of a sum by the shape of the batch.

    def new_runner(self, model: TextModel, blocks: int, limits: StepLimits) -> Runner:
        return PagedRunner(model, self, blocks)

    def prepare_linear(
        self,
        parts: Sequence[Matrix],
        bias: Tensor | None = None,
        gated: bool = False,
        precise: bool = False,
    ) -> Linear:
        return Linear(torch.cat([dense(part).float() for part in parts]).contiguous(), bias, gated)

    def prepare_experts(
        self, spec: ExpertsSpec, experts: Sequence[tuple[Linear, Linear]]
    ) -> Experts:
        return spec, experts

    def prepare_loras(self, each: Sequence[Sequence[Lora]], gated: bool) -> Loras:
        return [[it._replace(down=it.down.clone(), up=it.up.clone()) for it in own] for own in each]

    def new_cache(self, shape: CacheShape, blocks: int) -> Tensor:
        return torch.empty(blocks, shape.layers, BLOCK_SIZE, 2, shape.kv_heads, shape.head_dim)

    def prepare_attention(self, spec: AttentionSpec, cache: Tensor, layer: int) -> Attention:
        return Attention(spec, self.layer_of(spec, cache, layer))

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        return table.weight[ids]

    def linear(
        self,
        x: Tensor,
        layer: Linear,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        return _finish(functional.linear(x, layer.weight, layer.bias), layer, activation, residual)

    def adapted_linear(
        self,
        x: Tensor,
        layer: Linear,
        loras: Loras,
        adapters: Tensor,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        y = functional.linear(x, layer.weight, layer.bias)
        for adapter in set(adapters.tolist()) - {0}:
            rows = adapters == adapter
            for first, down, up, scale in loras[adapter - 1]:
                y[rows, first : first + len(up)] += x[rows] @ down.float().T @ up.float().T * scale
        return _finish(y, layer, activation, residual)

    def experts(
        self, x: Tensor, scores: Tensor, layer: Experts, residual: Tensor | None = None
    ) -> Tensor:
        spec, experts = layer
        chosen, best = self.top_k(scores, spec.used)  # [tokens, used]
        weights = (best - (best if spec.normalised else scores).logsumexp(1, keepdim=True)).exp()
        weights[scores.isnan().any(1)] = torch.nan
        weights = weights if spec.scales is None else weights * spec.scales[chosen]
        outputs = x.new_empty((*chosen.shape, x.shape[1]))
        for expert in set(chosen.flatten().tolist()):
            (up, down), (tokens, ranks) = experts[expert], torch.where(chosen == expert)
            outputs[tokens, ranks] = self.linear(self.linear(x[tokens], up, spec.activation), down)
        y = (outputs * weights[..., None]).sum(1)
        return y if residual is None else y + residual

    def delta_net(
        self,
        qkv: Tensor | None,
        gates: Tensor | None,
        layer: tuple[DeltaSpec, StateSlot],
        segments: Tensor,
    ) -> Tensor:
        return reference_recurrent.delta_net(qkv, gates, *layer, segments)

    def delay(
        self, x: Tensor | None, layer: tuple[DelaySpec, StateSlot], segments: Tensor
    ) -> Tensor:
        return reference_recurrent.delay(x, *layer, segments)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def head_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = torch.unflatten(
            qkv[:, : weights.numel()], 1, weights.shape
        )  # [tokens, heads, head_dim]
        heads.copy_(self.rms_norm(heads, weights, eps))

    def rotary(
        self, qkv: Tensor, heads: int, head_dim: int, rows: Tensor, table: Tensor, gap: int = 0
    ) -> None:
        x, pairs = torch.unflatten(qkv, 1, (-1, head_dim))[:, :heads], table.shape[1] // 2
        cos, sin = table[rows].unsqueeze(1).chunk(2, dim=2)
        a, b = x[..., :pairs], x[..., gap or pairs :][..., :pairs]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin

    def attention(self, qkv: Tensor, layer: Attention, batch: FlatBatch) -> Tensor:
        width = layer.spec.heads * layer.spec.head_dim
        if not layer.spec.borrows:
            self.write_cache(qkv[:, width:], layer, batch)
        last_seen = batch.positions
        if not layer.spec.causal:
            last_seen = last_seen[batch.starts[1:] - 1].repeat_interleave(batch.starts.diff())
        return _attend(qkv[:, :width], layer, batch, last_seen)

    def write_cache(self, kv: Tensor, layer: Attention, batch: FlatBatch) -> None:
        pairs = kv.reshape(-1, 2, layer.spec.kv_heads, layer.spec.head_dim)
        for span, blocks in _sequences(batch, layer):
            positions = batch.positions[span]
            layer.cache[blocks[positions // BLOCK_SIZE], positions % BLOCK_SIZE] = pairs[span]

    def full_attention(
        self, queries: Tensor, layer: Attention, batch: FlatBatch, length: int
    ) -> Tensor:
        return _attend(queries, layer, batch, batch.starts.new_full([len(queries)], length - 1))

    def attention_weights(
        self, queries: Tensor, layer: Attention, head: int, blocks: Tensor, length: int
    ) -> Tensor:
        spec = layer.spec
        keys = layer.cache[blocks, :, 0, head * spec.kv_heads // spec.heads].flatten(0, 1)
        return (queries @ keys[:length].T * spec.scale).softmax(1)

    def penalise(
        self, scores: Tensor, penalties: Sequence[Penalties | None], positions: Sequence[int]
    ) -> None:
        for row, own, position in zip(scores, penalties, positions, strict=True):
            if own:
                penalise(row, own, position)

    def mask(self, scores: Tensor, masks: Sequence[bytes | None]) -> None:
        for row, mask in zip(scores, masks, strict=True):
            if mask is not None:
                bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
                row[torch.from_numpy(bits[: len(row)] == 0)] = -torch.inf

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values = values.masked_fill(values.isnan(), -torch.inf)
        best, ids = values.sort(dim=1, descending=True, stable=True)
        return ids[:, :k].int(), best[:, :k]

    def sample(self, logits: Tensor, draws: Sequence[SamplingParams]) -> Tensor:
        tokens = [draw_token(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)


def _sequences(batch: FlatBatch, layer: Attention) -> Iterable[tuple[slice, Tensor]]:
    """Each sequence's tokens and its blocks."""
    spans = [slice(start, end) for start, end in pairwise(batch.starts.tolist())]
    return zip(spans, batch.block_table[:, layer.spec.group :: layer.spec.groups], strict=True)


def _attend(queries: Tensor, layer: Attention, batch: FlatBatch, last_seen: Tensor) -> Tensor:
    spec = layer.spec
    queries = queries.reshape(-1, spec.heads, spec.head_dim)
    out = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for span, blocks in _sequences(batch, layer):
        if span.start == span.stop:
            continue
        past = torch.arange(int(last_seen[span][-1]) + 1, device=queries.device)
        block_of = blocks[past // BLOCK_SIZE]
        cached = layer.cache[block_of, past % BLOCK_SIZE]
        cached[block_of == NO_BLOCK] = 0
        keys, values = cached.repeat_interleave(spec.heads // spec.kv_heads, dim=2).unbind(1)
        age = last_seen[span, None] - past  # [queries, past]
        hidden = (age < 0) | (age >= (spec.window or len(past)))
        scores = torch.einsum("qhd,khd->hqk", queries[span], keys) * spec.scale
        scores = scores.masked_fill(hidden, -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(age), 1)], 2)
        weights = scores.softmax(-1)[..., : len(past)]
        out[span] = torch.einsum("hqk,khd->qhd", weights, values)
    return out.flatten(1)
