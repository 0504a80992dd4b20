"""Linear layers, and the embedding and output head, which may be one matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.ops import Activation
from tokenloom_model.weights.base import LinearSpec, Projection, Scope, Stored


class Linear:
    """The first half of a gated layer's outputs is activated and then scales the second half."""

    def __init__(
        self,
        at: Scope,
        inputs: int,
        outputs: int | Sequence[Projection],
        *,
        bias: bool = False,
        gated: bool = False,
        stored: Stored = Stored.ROWS,
    ):
        parts = [Projection(at.name, outputs, bias)] if isinstance(outputs, int) else outputs
        self._ops = at.ops
        self._packed = at.weights.linear(LinearSpec(at.name, inputs, tuple(parts), gated, stored))

    @classmethod
    def fused(
        cls,
        at: Scope,
        inputs: int,
        outputs: dict[str, int],
        *,
        biased: Sequence[str] = (),
        gated: bool = False,
    ) -> "Linear":
        """Projections that take the same input, as one layer. `q` stands for `q_proj`."""
        parts = [Projection((at / f"{p}_proj").name, n, p in biased) for p, n in outputs.items()]
        return cls(at / f"{'_'.join(outputs)}_proj", inputs, parts, gated=gated)

    def __call__(
        self,
        x: Tensor,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        return self._ops.linear(x, self._packed, activation, residual)


class Vocabulary:
    """From tokens to vectors, and from vectors to each token's logit."""

    def __init__(
        self,
        at: Scope,
        size: int,
        width: int,
        *,
        tied: bool,
        head: str = "lm_head",
        screened: bool = True,
    ):
        self._ops = at.ops
        self._embedding, self._head = at.weights.embedding_and_head(
            at.name, (size, width), tied, head
        )
        self._subsets: dict[tuple[int, ...], Any] = {}
        at.ops.prepare_head(self._head, screened)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._ops.embed(self._embedding, token_ids)

    def logits(self, x: Tensor, best: list[int] | None = None) -> Tensor:
        return self._ops.head(x, self._head, best)

    def logits_of(self, x: Tensor, tokens: tuple[int, ...]) -> Tensor:
        """Of these tokens alone."""
        if tokens not in self._subsets:
            ids = torch.tensor(tokens, dtype=torch.int32, device=self._ops.device)
            self._subsets[tokens] = self._ops.take_outputs(self._head, ids)
        return self._ops.linear(x, self._subsets[tokens])
