"""BERT and RoBERTa: encoders whose tokens all see one another, with a norm after each branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, FlatBatch, KvCache
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import Attention, SelfAttention, shared_cache
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import LayerNorm
from tokenloom_model.models.base import Model, sizes
from tokenloom_model.weights.base import Scope

_QKV = ("query", "key", "value")


@dataclass(frozen=True)
class _Block:
    attention: SelfAttention
    attention_norm: LayerNorm
    mlp: Mlp
    mlp_norm: LayerNorm

    def finish(self, x: Tensor, heads: Tensor) -> Tensor:
        x = self.attention_norm(self.attention.out(heads, residual=x))
        return self.mlp_norm(self.mlp(x, residual=x))


class Bert(Model):
    defaults = sizes(width=768, inner=3072, layers=12, heads=12, context=512)
    harmless = (
        "*_dropout_prob",
        "directionality",
        "pooler_*",
        "finetuning_task",
        "num_labels",
        "use_*_attention",
    )
    classes = ("Model", "ForMaskedLM", "ForPreTraining")
    purpose = "text embedding or reranking"
    heads_of_pretraining: tuple[str, ...] = ("cls.",)
    classifier_names = ("pooler.dense", "classifier")  # With a tanh between them.

    def __init__(self, config: Config, at: Scope):
        config.refuse_others({"position_embedding_type": ("absolute",), "is_decoder": (False,)})
        config.get("position_embedding_type", "absolute")
        width, heads = config.size("hidden_size"), config.size("num_attention_heads")
        if width % heads:
            raise config.refusal("num_attention_heads", f"which does not divide the width, {width}")
        inner, eps = config.size("intermediate_size"), config.get("layer_norm_eps", 1e-12)
        activation = config.activation("hidden_act", "gelu")
        spec = AttentionSpec(heads, heads, width // heads, (width // heads) ** -0.5, causal=False)

        def block(at: Scope) -> _Block:
            parts = dict.fromkeys(_QKV, width)
            qkv = Linear.fused(at / "attention.self", width, parts, "{}", biased=_QKV)
            out = Linear(at / "attention.output.dense", width, width, bias=True)
            up = Linear(at / "intermediate.dense", width, inner, bias=True)
            down = Linear(at / "output.dense", inner, width, bias=True)
            return _Block(
                SelfAttention(at.ops, spec, qkv, out),
                LayerNorm(at / "attention.output.LayerNorm", width, eps),
                Mlp(up, activation, down),
                LayerNorm(at / "output.LayerNorm", width, eps),
            )

        self.ops, tables = at.ops, at / "embeddings"
        self._words = tables.tensor("word_embeddings.weight", config.size("vocab_size"), width)
        self._context = config.size("max_position_embeddings")
        self._types = config.size("type_vocab_size", 2)
        positions = tables.tensor("position_embeddings.weight", self._context, width)
        types = tables.tensor("token_type_embeddings.weight", self._types, width)
        self._places = (types[:2, None] + positions).flatten(0, 1)  # [types * context, width]
        self._first_norm = LayerNorm(tables / "LayerNorm", width, eps)
        layers = range(config.size("num_hidden_layers"))
        self._blocks = [block(at / "encoder.layer" / n) for n in layers]
        at.weights.pass_over(*self.heads_of_pretraining)

    @property
    def attention_layers(self) -> Sequence[Attention]:
        """Keys and values last only for their layer, so the cache needs room for one."""
        return [self._blocks[0].attention]

    def new_cache(self, blocks: int) -> KvCache:
        return shared_cache([block.attention for block in self._blocks], blocks)

    def places_of(self, tokens: Sequence[int], second_from: int) -> Sequence[int]:
        """Each token's row in the table of positions, for a batch's `rotary_rows`."""
        first = second_from if second_from and self._types > 1 else len(tokens)
        return [*range(first), *range(self._context + first, self._context + len(tokens))]

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        x = self.ops.take_rows(self._words, batch.token_ids)
        self.ops.add_rows(x, self._places, batch.rotary_positions)
        x = self._first_norm(x)
        for block in self._blocks:
            heads = block.attention(x, batch, cache)
            if block is self._blocks[-1] and batch.wanted is not None:
                x, heads = (self.ops.take_rows(each, batch.wanted) for each in (x, heads))
            x = block.finish(x, heads)
        return x


class Roberta(Bert):
    heads_of_pretraining = ("lm_head.",)
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def __init__(self, config: Config, at: Scope):
        super().__init__(config, at)
        self._pad = config.get("pad_token_id", 1)

    def places_of(self, tokens: Sequence[int], second_from: int) -> Sequence[int]:
        """Positions count on from the pad token's id, which itself always has that one."""
        counts = accumulate(token != self._pad for token in tokens)
        return [
            self._pad + n * (token != self._pad) for token, n in zip(tokens, counts, strict=True)
        ]
