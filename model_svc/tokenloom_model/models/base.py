"""What a runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch


class CausalModel(ABC):
    attention_specs: list[AttentionSpec]  # One per layer.

    @property
    def cache_shape(self) -> CacheShape:
        first = self.attention_specs[0]
        return CacheShape(len(self.attention_specs), first.kv_heads, first.head_dim)

    @abstractmethod
    def forward(self, batch: FlatBatch, attention: Sequence[Any]) -> Tensor:
        """Returns [wanted tokens, width]. `attention` is `attention_specs`, bound to a cache.

        The last layer needs only keys and values from the tokens that are not wanted.
        """

    @abstractmethod
    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor:
        """The final norm and the head, for only the rows of `forward` that are wanted.

        With `best`, only that many of each row's largest logits need be right, and still largest.
        """
