"""What every native model has, and the forward pass of those that generate text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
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
from tokenloom_model.layers.attention import Attention
from tokenloom_model.layers.block import Block
from tokenloom_model.layers.linear import Vocabulary
from tokenloom_model.layers.norm import Norm
from tokenloom_model.weights.base import Scope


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
    defaults: ClassVar[Mapping[str, Any]] = {}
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
        if not all(str(name).endswith(cls.classes) for name in names):
            raise config.refusal("architectures", f"which is not a {cls.purpose} model")
        return config

    @property
    @abstractmethod
    def attention_layers(self) -> Sequence[Attention]: ...

    @cached_property
    def layout(self) -> CacheLayout:
        return CacheLayout.of([layer.cache for layer in self.attention_layers], self.rescale_after)

    @property
    def cache_shape(self) -> CacheShape:
        (heads,) = {(layer.spec.kv_heads, layer.spec.head_dim) for layer in self.attention_layers}
        return CacheShape(self.layout.layers_per_block, *heads)

    def new_cache(self, blocks: int) -> KvCache:
        store, groups = self.ops.new_cache(self.cache_shape, blocks), len(self.layout.groups)
        bound = {}
        for layer, slot in zip(self.attention_layers, self.layout.slots, strict=True):
            spec = replace(layer.spec, group=slot.group, groups=groups)
            bound[layer] = self.ops.prepare_attention(spec, store, slot.layer)
        return KvCache(store, bound)

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        return self.vocabulary.logits(self.final_norm(hidden), best)


class CausalModel(Model):
    storage = ("quantization_config", "compression_config")
    blocks: Sequence[Block]

    @property
    def attention_layers(self) -> Sequence[Attention]:
        return [block.attention for block in self.blocks]

    def embed(self, batch: FlatBatch) -> Tensor:
        return self.vocabulary.embed(batch.token_ids)

    def forward(self, batch: FlatBatch, cache: KvCache) -> Tensor:
        x = self.embed(batch)  # [tokens, width]
        for block in self.blocks:
            heads = block.attend(x, batch, cache)
            # Of the tokens that are not wanted, the last block needs only keys and values.
            if block is self.blocks[-1] and batch.wanted is not None:
                x, heads = (self.ops.take_rows(each, batch.wanted) for each in (x, heads))
            x = block.finish(x, heads)
        return x
