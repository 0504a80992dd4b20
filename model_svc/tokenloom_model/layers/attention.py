"""Attention layers. Each declares the kind of cache that it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch, KvCache, Ops
from tokenloom_model.cache.layout import CacheKind, Cross, Full, Window
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.norm import HeadNorm
from tokenloom_model.layers.rotary import Rotary
from tokenloom_model.weights.base import Scope


@dataclass(eq=False)
class SelfAttention:
    ops: Ops[Any, Any]
    spec: AttentionSpec
    qkv: Linear
    out: Linear
    rotary: Rotary | None = None
    head_norm: HeadNorm | None = None
    source: "SelfAttention | None" = None  # The layer whose keys and values it borrows.
    # Which of `qkv`'s heads are the queries, keys and values, if not all in order; and the gates.
    order: Tensor | None = None
    gates: Tensor | None = None

    def __post_init__(self) -> None:
        first = self.spec.heads
        self._kv = _indices(self.ops, range(first, first + 2 * self.spec.kv_heads))

    @classmethod
    def separate(
        cls,
        at: Scope,
        width: int,
        spec: AttentionSpec,
        rotary: Rotary | None,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        head_norm: HeadNorm | None = None,
        source: "SelfAttention | None" = None,
        gated: bool = False,
        keys_as_values: bool = False,
    ) -> "SelfAttention":
        """From `q_proj`, `k_proj`, `v_proj` and `o_proj`. If `gated`, a gate follows each query."""
        step, kv_heads = 2 if gated else 1, spec.own_kv_heads
        heads = {"q": step * spec.heads, "k": kv_heads, "v": 0 if keys_as_values else kv_heads}
        parts = {name: count * spec.head_dim for name, count in heads.items() if count}
        qkv = Linear.fused(at, width, parts, biased=list(parts) if qkv_bias else ())
        out = Linear(at / "o_proj", spec.heads * spec.head_dim, width, bias=out_bias)

        queries, rest = range(0, heads["q"], step), range(heads["q"], sum(heads.values()))
        order = [*queries, *rest, *(rest if keys_as_values else ())]
        return cls(
            *(at.ops, spec, qkv, out, rotary, head_norm, source),
            order=_indices(at.ops, order) if gated or keys_as_values else None,
            gates=_indices(at.ops, range(1, heads["q"], 2)) if gated else None,
        )

    @property
    def cache(self) -> CacheKind:
        return Window(self.spec.window) if self.spec.window else Full()

    def __call__(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        """Returns the heads. The caller applies `out`, to the tokens that it still needs."""
        projected = self.qkv(x)
        heads = self.ops.attention(self._turned(projected, batch), cache.layers[self], batch)
        if self.gates is not None:
            gates = self.ops.take_parts(projected, self.gates, self.spec.head_dim)
            self.ops.multiply(heads, gates, Activation.SIGMOID)
        return heads

    def write(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> None:
        """Only the keys and values."""
        kv = self.ops.take_parts(self._turned(self.qkv(x), batch), self._kv, self.spec.head_dim)
        self.ops.write_cache(kv, cache.layers[self], batch)

    def _turned(self, qkv: Tensor, batch: FlatBatch) -> Tensor:
        """[tokens, (heads + 2 * own_kv_heads) * head_dim]"""
        if self.order is not None:
            qkv = self.ops.take_parts(qkv, self.order, self.spec.head_dim)
        if self.head_norm:
            self.head_norm(qkv)
        if self.rotary:
            self.rotary(qkv, self.spec, batch)
        return qkv


def _indices(ops: Ops[Any, Any], values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


@dataclass(frozen=True, eq=False)
class CrossAttention:
    """Unmasked attention to keys and values that are all cached before any query is asked."""

    ops: Ops[Any, Any]
    spec: AttentionSpec
    query: Linear
    kv: Linear
    out: Linear
    cache: CacheKind = Cross()  # noqa: RUF009 (frozen)
    source: None = None

    def write(self, encoded: Tensor, batch: FlatBatch, cache: KvCache) -> None:
        self.ops.write_cache(self.kv(encoded), cache.layers[self], batch)

    def __call__(self, queries: Tensor, batch: FlatBatch, cache: KvCache, length: int) -> Tensor:
        """Takes what `query` gives, and returns what `out` takes."""
        return self.ops.full_attention(queries, cache.layers[self], batch, length)


Attention = SelfAttention | CrossAttention


def shared_cache(layers: Sequence[Attention], blocks: int) -> KvCache:
    """Scratch space for like layers, each of which is done with it before the next begins."""
    ops, spec = layers[0].ops, layers[0].spec
    store = ops.new_cache(CacheShape(1, spec.kv_heads, spec.head_dim), blocks)
    return KvCache(store, dict.fromkeys(layers, ops.prepare_attention(spec, store, 0)))
