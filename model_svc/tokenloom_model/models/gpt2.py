"""GPT-2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, FlatBatch, Ops
from tokenloom_model.config import Config
from tokenloom_model.models.base import CausalModel
from tokenloom_model.weights.base import Take, Weights

Norm = tuple[Tensor, Tensor, float]  # Weight, bias, epsilon.


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Any
    attention_out: Any
    mlp_norm: Norm
    up: Any
    down: Any


class Gpt2(CausalModel):
    def __init__(self, config: Config, weights: Weights, ops: Ops[Any, Any]):
        width, heads = config.size("n_embd", 768), config.size("n_head", 12)
        if width % heads:
            raise config.refusal("n_head", f"which does not divide n_embd, {width}")
        inner = config.size("n_inner", 4 * width)
        eps = config.get("layer_norm_epsilon", 1e-5)
        head_dim = width // heads
        scale = head_dim**-0.5 if config.get("scale_attn_weights", True) else 1.0
        by_layer = config.get("scale_attn_by_inverse_layer_idx", False)
        self.attention_specs = [
            AttentionSpec(heads, heads, head_dim, scale / (index + 1) if by_layer else scale)
            for index in range(config.size("n_layer", 12))
        ]
        self._ops = ops
        self._activation = config.activation("activation_function", "gelu_new")

        def norm(name: str) -> Norm:
            weight, bias = (weights.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
            return weight, bias, eps

        def linear(name: str, inputs: int, outputs: int) -> Any:
            def join(take: Take) -> tuple[Tensor, Tensor]:
                weight = take(f"{name}.weight", inputs, outputs)  # Stored transposed.
                return weight.T, take(f"{name}.bias", outputs)

            return weights.linear(name, inputs, outputs, join)

        self._embedding, self._head = weights.embedding_and_head(
            "wte", (config.size("vocab_size"), width), config.get("tie_word_embeddings", True)
        )
        ops.prepare_screen(self._head)
        context = config.size("max_position_embeddings", config.size("n_positions", 1024))
        self._positions = weights.tensor("wpe.weight", context, width)
        self._layers = [
            Layer(
                norm(f"h.{index}.ln_1"),
                linear(f"h.{index}.attn.c_attn", width, 3 * width),
                linear(f"h.{index}.attn.c_proj", width, width),
                norm(f"h.{index}.ln_2"),
                linear(f"h.{index}.mlp.c_fc", width, inner),
                linear(f"h.{index}.mlp.c_proj", inner, width),
            )
            for index in range(len(self.attention_specs))
        ]
        self._final_norm = norm("ln_f")

    def forward(self, batch: FlatBatch, attention: Sequence[Any]) -> Tensor:
        ops = self._ops
        x = ops.embed(self._embedding, batch.token_ids)  # [tokens, width]
        ops.add_rows(x, self._positions, batch.positions)
        for layer, cached in zip(self._layers, attention, strict=True):
            qkv = ops.linear(ops.layer_norm(x, *layer.attention_norm), layer.qkv)
            mixed = ops.attention(qkv, cached, batch)
            if layer is self._layers[-1] and batch.wanted is not None:
                x, mixed = ops.take_rows(x, batch.wanted), ops.take_rows(mixed, batch.wanted)
            x = ops.linear(mixed, layer.attention_out, residual=x)
            inner = ops.linear(ops.layer_norm(x, *layer.mlp_norm), layer.up, self._activation)
            x = ops.linear(inner, layer.down, residual=x)
        return x

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        return self._ops.head(self._ops.layer_norm(hidden, *self._final_norm), self._head, best)
