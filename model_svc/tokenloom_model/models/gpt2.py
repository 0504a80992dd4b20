"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

from typing import Any

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, FlatBatch
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.linear import Linear, Vocabulary
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import LayerNorm
from tokenloom_model.models.base import CausalModel
from tokenloom_model.weights.base import Scope, Stored

# transformers also takes the sizes under the usual names, and lets those win.
_NAMES = {"hidden_size": "n_embd", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}


class Gpt2(CausalModel):
    @classmethod
    def options(cls, stated: dict[str, Any]) -> dict[str, Any]:
        renamed = {own: stated[usual] for usual, own in _NAMES.items() if usual in stated}
        return {name: value for name, value in stated.items() if name not in _NAMES} | renamed

    def __init__(self, config: Config, at: Scope):
        width, heads = config.size("n_embd", 768), config.size("n_head", 12)
        if width % heads:
            raise config.refusal("n_head", f"which does not divide n_embd, {width}")
        inner, eps = config.size("n_inner", 4 * width), config.get("layer_norm_epsilon", 1e-5)
        activation = config.activation("activation_function", "gelu_new")
        scale = (width // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        by_layer = config.get("scale_attn_by_inverse_layer_idx", False)

        def linear(at: Scope, inputs: int, outputs: int) -> Linear:
            return Linear(at, inputs, outputs, bias=True, stored=Stored.COLUMNS)

        def block(at: Scope, index: int) -> Block:
            spec = AttentionSpec(
                heads, heads, width // heads, scale / (index + 1) if by_layer else scale
            )
            qkv, out = (
                linear(at / "attn.c_attn", width, 3 * width),
                linear(at / "attn.c_proj", width, width),
            )
            up, down = (
                linear(at / "mlp.c_fc", width, inner),
                linear(at / "mlp.c_proj", inner, width),
            )
            return Block(
                LayerNorm(at / "ln_1", width, eps),
                SelfAttention(at.ops, spec, qkv, out),
                LayerNorm(at / "ln_2", width, eps),
                Mlp(up, activation, down),
            )

        self.ops, tied = at.ops, config.get("tie_word_embeddings", True)
        self.vocabulary = Vocabulary(at / "wte", config.size("vocab_size"), width, tied=tied)
        context = config.size("max_position_embeddings", config.size("n_positions", 1024))
        self._positions = at.tensor("wpe.weight", context, width)
        self.blocks = [block(at / "h" / n, n) for n in range(config.size("n_layer", 12))]
        self.final_norm = LayerNorm(at / "ln_f", width, eps)

    def embed(self, batch: FlatBatch) -> Tensor:
        x = super().embed(batch)
        self.ops.add_rows(x, self._positions, batch.positions)
        return x
