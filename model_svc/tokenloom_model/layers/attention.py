"""Attention layers. Each declares the kind of cache that it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch, KvCache, Ops
from tokenloom_model.cache.layout import CacheKind, Cross, Full, Window
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.norm import QkNorm
from tokenloom_model.layers.rotary import Rotary
from tokenloom_model.weights.base import Scope


@dataclass(frozen=True, eq=False)
class SelfAttention:
    ops: Ops[Any, Any]
    spec: AttentionSpec
    qkv: Linear
    out: Linear
    rotary: Rotary | None = None
    qk_norm: QkNorm | None = None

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
        qk_norm: QkNorm | None = None,
    ) -> "SelfAttention":
        """From `q_proj`, `k_proj`, `v_proj` and `o_proj`."""
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        parts = {"q": queries, "k": keys, "v": keys}
        qkv = Linear.fused(at, width, parts, biased=list(parts) if qkv_bias else ())
        out = Linear(at / "o_proj", queries, width, bias=out_bias)
        return cls(at.ops, spec, qkv, out, rotary, qk_norm)

    @property
    def cache(self) -> CacheKind:
        return Window(self.spec.window) if self.spec.window else Full()

    def __call__(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        """Returns the heads. The caller applies `out`, to the tokens that it still needs."""
        qkv = self.qkv(x)  # [tokens, (heads + 2 * kv_heads) * head_dim]
        if self.qk_norm:
            self.qk_norm(qkv)
        if self.rotary:
            self.rotary(qkv, self.spec, batch)
        return self.ops.attention(qkv, cache.layers[self], batch)


@dataclass(frozen=True, eq=False)
class CrossAttention:
    """Unmasked attention to keys and values that are all cached before any query is asked."""

    ops: Ops[Any, Any]
    spec: AttentionSpec
    query: Linear
    kv: Linear
    out: Linear
    cache: CacheKind = Cross()  # noqa: RUF009 (frozen)

    def write(self, source: Tensor, batch: FlatBatch, cache: KvCache) -> None:
        self.ops.write_cache(self.kv(source), cache.layers[self], batch)

    def __call__(self, queries: Tensor, batch: FlatBatch, cache: KvCache, length: int) -> Tensor:
        """Takes what `query` gives, and returns what `out` takes."""
        return self.ops.full_attention(queries, cache.layers[self], batch, length)


Attention = SelfAttention | CrossAttention


def shared_cache(layers: Sequence[Attention], blocks: int) -> KvCache:
    """Scratch space for like layers, each of which is done with it before the next begins."""
    ops, spec = layers[0].ops, layers[0].spec
    store = ops.new_cache(CacheShape(1, spec.kv_heads, spec.head_dim), blocks)
    return KvCache(store, dict.fromkeys(layers, ops.prepare_attention(spec, store, 0)))
