"""A model whose answer is one vector for a whole text: an embedding, or a reranker's score."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.runtime.pooling_config import EMBED, Pooling
from tokenloom_model.backends.activations import Activation
from tokenloom_model.config import Config
from tokenloom_model.layers.linear import Linear
from tokenloom_model.models.base import CausalModel
from tokenloom_model.models.bert import Bert
from tokenloom_model.weights.base import Scope

Floats = NDArray[np.float32]
_LEAST_LENGTH = 1e-12


def reads_in_chunks(family: type, pooling: Pooling) -> bool:
    """Whether a text can be read as a prompt is: over several steps, and from the prefix cache."""
    return issubclass(family, CausalModel) and pooling.modes == ("lasttoken",)


class Pooled:
    def __init__(
        self, family: type[Bert | CausalModel], config: Config, at: Scope, pooling: Pooling
    ):
        if issubclass(family, CausalModel) and not pooling.answer_tokens:
            config.values = {**config.values, "tie_word_embeddings": True}  # It needs no head.
            at.weights.pass_over("lm_head.")
        self.body, self.pooling, self._ops = family(config, at), pooling, at.ops
        self._layers: list[Linear] = []
        if pooling.task != EMBED and not pooling.answer_tokens:
            width = config.size("hidden_size")
            if isinstance(self.body, Bert):
                inner, last = (at / name for name in self.body.classifier_names)
                self._layers = [
                    Linear(inner, width, width, bias=True, precise=True),
                    Linear(last, width, 1, bias=True, precise=True),
                ]
            else:
                self._layers = [Linear(at / "score", width, 1, precise=True)]
        at.weights.pass_over("pooler.")

    def wanted(self, length: int) -> range:
        """The tokens of a text whose states make its vector."""
        if self.pooling.modes == ("cls",):
            return range(1)
        return range(length - 1 if self.pooling.modes == ("lasttoken",) else 0, length)

    def vectors(self, hidden: Tensor, counts: Sequence[int], sizes: Sequence[int]) -> list[Floats]:
        """`hidden` has so many wanted tokens of each text. Embeddings are cut to `sizes`."""
        if isinstance(self.body, CausalModel):
            hidden = self.body.final_norm(hidden)
        if self.pooling.task != EMBED:
            return list(self._scores(hidden).cpu().numpy().copy())
        texts = np.split(hidden.float().cpu().numpy(), np.cumsum(counts[:-1]))
        return [self._embedding(states, size) for states, size in zip(texts, sizes, strict=True)]

    def _scores(self, x: Tensor) -> Tensor:
        """[texts, 1]"""
        if tokens := self.pooling.answer_tokens:
            x = self.body.vocabulary.logits_of(x, tokens)
            x = (x[:, :1] - x[:, 1:]).contiguous() if len(tokens) > 1 else x
        for layer in self._layers:
            x = layer(x)
            if layer is not self._layers[-1]:
                self._ops.soft_cap(x, 1.0)  # tanh
        if self.pooling.sigmoid:
            self._ops.multiply(ones := torch.ones_like(x), x, Activation.SIGMOID)
            return ones
        return x

    def _embedding(self, states: Floats, size: int) -> Floats:
        vector = np.concatenate([_pool(states, mode) for mode in self.pooling.modes])[
            : size or None
        ]
        if self.pooling.normalised and np.isfinite(vector).all():
            vector /= max(math.sqrt(math.fsum((vector * vector).tolist())), _LEAST_LENGTH)
        return vector.astype(np.float32)


def _pool(states: Floats, mode: str) -> NDArray[np.float64]:
    """NumPy adds whole rows one after another, so no vector width shows in a sum."""
    if mode in ("cls", "lasttoken"):
        return np.array(states[0 if mode == "cls" else -1], np.float64)
    if mode == "max":
        return np.array(states.max(0), np.float64)
    total: NDArray[np.float64] = np.add.reduce(states, 0, np.float64)
    return total / (len(states) if mode == "mean" else math.sqrt(len(states)))
