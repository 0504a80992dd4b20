"""The Llama family: Llama and SmolLM2, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, FlatBatch, Ops
from tokenloom_model.config import Config
from tokenloom_model.layers.rotary import rotary_table
from tokenloom_model.models.base import CausalModel
from tokenloom_model.models.llama_shape import read_shape
from tokenloom_model.weights.base import Take, Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Any
    head_norms: Tensor | None  # [heads + kv_heads, head_dim]
    attention_out: Any
    mlp_norm: Tensor
    gate_and_up: Any
    down: Any


class Llama(CausalModel):
    def __init__(self, config: Config, weights: Weights, ops: Ops[Any, Any]):
        shape = read_shape(config)
        width, dim = shape.width, shape.head_dim
        self.attention_specs = [
            AttentionSpec(shape.heads, shape.kv_heads, dim, dim**-0.5, window)
            for window in shape.windows
        ]
        self._ops = ops
        self._eps = config.get("rms_norm_eps", 1e-6)
        self._activation = config.activation("hidden_act", "silu")
        self._rotated_heads = shape.heads + shape.kv_heads
        context = config.size("max_position_embeddings")
        self._rotary = rotary_table(config, dim, context).to(ops.device)

        def linear(at: str, inputs: int, bias: bool, gated: bool = False, **parts: int) -> Any:
            """Joins the named projections, each with that many outputs, into one."""

            def join(take: Take) -> tuple[Tensor, Tensor | None]:
                rows = [take(f"{at}.{p}_proj.weight", n, inputs) for p, n in parts.items()]
                biases = [take(f"{at}.{p}_proj.bias", n) for p, n in parts.items() if bias]
                return torch.cat(rows), torch.cat(biases) if bias else None

            outputs = sum(parts.values()) // (2 if gated else 1)
            return weights.linear(f"{at}.{'_'.join(parts)}_proj", inputs, outputs, join, gated)

        def head_norms(at: str) -> Tensor:
            query = weights.tensor(f"{at}.q_norm.weight", dim).expand(shape.heads, dim)
            key = weights.tensor(f"{at}.k_norm.weight", dim).expand(shape.kv_heads, dim)
            return torch.cat([query, key])

        def layer(at: str) -> Layer:
            attention, mlp = f"{at}.self_attn", f"{at}.mlp"
            queries, keys = shape.heads * dim, shape.kv_heads * dim
            return Layer(
                weights.tensor(f"{at}.input_layernorm.weight", width),
                linear(attention, width, shape.qkv_bias, False, q=queries, k=keys, v=keys),
                head_norms(attention) if shape.head_norms else None,
                linear(attention, queries, shape.out_bias, False, o=width),
                weights.tensor(f"{at}.post_attention_layernorm.weight", width),
                linear(mlp, width, shape.mlp_bias, True, gate=shape.inner, up=shape.inner),
                linear(mlp, shape.inner, shape.mlp_bias, False, down=width),
            )

        self._embedding, self._head = weights.embedding_and_head(
            "embed_tokens",
            (config.size("vocab_size"), width),
            config.get("tie_word_embeddings", False),
        )
        ops.prepare_screen(self._head)
        self._layers = [layer(f"layers.{index}") for index in range(len(shape.windows))]
        self._final_norm = weights.tensor("norm.weight", width)

    def forward(self, batch: FlatBatch, attention: Sequence[Any]) -> Tensor:
        ops, eps = self._ops, self._eps
        x = ops.embed(self._embedding, batch.token_ids)  # [tokens, width]
        for layer, cached in zip(self._layers, attention, strict=True):
            qkv = ops.linear(ops.rms_norm(x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                ops.head_norm(qkv, layer.head_norms, eps)
            ops.rotary(qkv, self._rotated_heads, batch.positions, self._rotary)
            mixed = ops.attention(qkv, cached, batch)
            if layer is self._layers[-1] and batch.wanted is not None:
                x, mixed = ops.take_rows(x, batch.wanted), ops.take_rows(mixed, batch.wanted)
            x = ops.linear(mixed, layer.attention_out, residual=x)
            normed = ops.rms_norm(x, layer.mlp_norm, eps)
            inner = ops.linear(normed, layer.gate_and_up, self._activation)
            x = ops.linear(inner, layer.down, residual=x)
        return x

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        normed = self._ops.rms_norm(hidden, self._final_norm, self._eps)
        return self._ops.head(normed, self._head, best)
