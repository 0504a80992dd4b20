"""What every native model has, and the forward pass of those that generate text."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from tokenloom.runtime.model_config import class_defaults, read_stated
from tokenloom.runtime.model_files import CONFIG, origin
from tokenloom_model.backends.ops import CacheShape, FlatBatch, KvCache, Ops
from tokenloom_model.cache.layout import CacheLayout
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import Attention, SelfAttention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.experts import Experts
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.norm import Norm
from tokenloom_model.layers.predictor import Predictor
from tokenloom_model.layers.recurrent import GatedDeltaNet, Recurrent
from tokenloom_model.models.cache_plan import CachePlan
from tokenloom_model.weights.adapters import Adapters
from tokenloom_model.weights.base import Scope

_OF_THE_WHOLE = (
    *("model_type", "architectures", "quantization_config", "tie_word_embeddings"),
    *("vocab_size", "max_position_embeddings"),  # As the model's card reads them.
)


def sizes(*, width: int, inner: int, layers: int, heads: int, context: int) -> dict[str, Any]:
    """Under the names that most configs give them."""
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
    }


class Model(ABC):
    # What transformers' class takes for sizes that config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {}
    # Options that this family reads or ignores and others refuse.
    implemented: ClassVar[tuple[str, ...]] = ()
    harmless: ClassVar[tuple[str, ...]] = ()  # Patterns of options that change no answer.
    # How the names in `architectures` may end, and what such a model is.
    classes: ClassVar[tuple[str, ...]] = ("ForCausalLM", "Model")
    purpose: ClassVar[str] = "text generation"
    # Options that say how the weights are stored. Their reader checks them.
    storage: ClassVar[tuple[str, ...]] = ()

    ops: Ops[Any, Any]
    vocabulary: Vocabulary
    final_norm: Norm
    rescale_after: int | None = None  # As in `CacheLayout`.
    adapters: Adapters | None = None  # Those of its layers' scope.

    @abstractmethod
    def __init__(self, config: Config, at: Scope): ...

    @classmethod
    def runs(cls, stated: Mapping[str, Any]) -> bool:
        """If not, the checkpoint runs through its class in transformers."""
        return True

    @classmethod
    def options(cls, stated: dict[str, Any]) -> dict[str, Any]:
        """config.json as the constructor reads it."""
        return {**cls.defaults, **stated}

    @classmethod
    def read_config(cls, folder: Path) -> Config:
        """Refuses what the small files rule out."""
        options = cls.options(read_stated(folder))
        vocab_size = class_defaults(options["model_type"]).get("vocab_size")
        file = origin(folder / CONFIG).name
        config = Config({"vocab_size": vocab_size} | options, harmless=cls.harmless, file=file)
        config.get("model_type", "")
        config.refuse_unimplemented(*cls.implemented, *cls.storage)
        names: list[object] = config.get("architectures", [])
        classes = (*cls.classes, "ForSequenceClassification")  # `read_pooling` checks a reranker.
        if not all(str(name).endswith(classes) for name in names):
            raise config.refusal("architectures", f"which is not a {cls.purpose} model")
        return config

    @property
    @abstractmethod
    def attention_layers(self) -> Sequence[Attention]: ...

    @property
    def recurrent_layers(self) -> Sequence[Recurrent]:
        return ()

    def load_predictor(self, at: Scope) -> None:  # noqa: B027 (optional)
        """If the family has one and the files do. Call it before the cache is laid out."""

    @property
    def gains_by_a_copy(self) -> bool:
        """Whether a rounded copy is worth its memory as a source of drafts."""
        return False

    @property
    def adapted(self) -> bool:
        return self.adapters is not None

    @cached_property
    def _cache_plan(self) -> CachePlan:
        return CachePlan(self.ops, self.attention_layers, self.recurrent_layers, self.rescale_after)

    @property
    def layout(self) -> CacheLayout:
        return self._cache_plan.layout

    @property
    def cache_shape(self) -> CacheShape:
        return self._cache_plan.shape

    def new_cache(self, blocks: int) -> KvCache:
        return self._cache_plan.new_cache(blocks)

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        return self.vocabulary.logits(self.final_norm(hidden), best)


class CausalModel(Model):
    storage = ("quantization_config", "compression_config")
    blocks: Sequence[Block]
    predictor: Predictor | None = None
    narrows_early = hears = False  # As in `TextModel`.
    unread_values = 0  # Of large tables, of which a step reads only its tokens' rows.

    @property
    def experts(self) -> list[Experts]:
        return [block.experts for block in self.blocks if block.experts]

    @property
    def gains_by_a_copy(self) -> bool:
        """With experts, checking several tokens reads several times the weights."""
        return not (self.predictor or self.experts)

    @property
    def attention_layers(self) -> Sequence[Attention]:
        own = [b.attention for b in self.blocks if isinstance(b.attention, SelfAttention)]
        return [*own, self.predictor.attention] if self.predictor else own

    @property
    def recurrent_layers(self) -> Sequence[Recurrent]:
        own = [b.attention for b in self.blocks if isinstance(b.attention, GatedDeltaNet)]
        return [*own, self.predictor.delay] if self.predictor else own

    def embed(self, batch: FlatBatch) -> Tensor:
        return self.vocabulary.embed(batch.token_ids)

    def passes(self, batch: FlatBatch, cache: KvCache) -> Iterator[Tensor]:
        """The residual stream after each block."""
        x = self.embed(batch)  # [tokens, width]
        for block in self.blocks:
            heads = block.attend(x, batch, cache)
            # Of the tokens that are not wanted, the last block needs only keys and values.
            if block is self.blocks[-1] and batch.wanted is not None:
                x, heads = (self.ops.take_rows(each, batch.wanted) for each in (x, heads))
            yield (x := block.finish(x, heads))

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        narrowed = replace(batch, wanted=None) if self.predictor else batch
        with self.adapters.applied_to(batch) if self.adapters else nullcontext():
            x = deque(self.passes(narrowed, cache), maxlen=1).pop()
        if not self.predictor:
            return x
        self.predictor.follow(self.final_norm(x), batch, cache)
        return x if batch.wanted is None else self.ops.take_rows(x, batch.wanted)

    def redo(self, segments: Tensor, cache: KvCache) -> None:
        for layer in self.recurrent_layers:
            layer.redo(segments, cache)


class MultimodalModel(CausalModel):
    """A family whose checkpoints may also take images or sound. Only the text is served."""

    classes = (*CausalModel.classes, "ForConditionalGeneration")
    harmless: ClassVar[tuple[str, ...]] = ("*_token_index", "*_config", "cache_implementation")

    @classmethod
    def options(cls, stated: dict[str, Any]) -> dict[str, Any]:
        """Such a checkpoint keeps the options of its text apart."""
        if (text := Config(stated).optional("text_config", dict)) is not None:
            stated = text | {k: stated[k] for k in _OF_THE_WHOLE if stated.get(k) is not None}
        return super().options(stated)
