"""Linear layers, and the embedding and output head, which may be one matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenloom_model.backends.activations import Activation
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
        precise: bool = False,
    ):
        """A `precise` layer is small and touchy, as a router is, and is never rounded."""
        parts = [Projection(at.name, outputs, bias)] if isinstance(outputs, int) else outputs
        self._ops = at.ops
        spec = LinearSpec(at.name, inputs, tuple(parts), gated, stored, precise)
        self.packed = at.weights.linear(spec)
        self._adapters = at.adapters
        self._loras = at.adapters and at.adapters.loras_for(at, spec)

    @classmethod
    def fused(
        cls,
        at: Scope,
        inputs: int,
        outputs: dict[str, int],
        naming: str = "{}_proj",
        *,
        biased: Sequence[str] = (),
        gated: bool = False,
        precise: bool = False,
    ) -> "Linear":
        """Projections that take the same input, as one layer. `naming` makes `q` `q_proj`."""
        parts = [
            Projection((at / naming.format(p)).name, n, p in biased) for p, n in outputs.items()
        ]
        return cls(
            at / naming.format("_".join(outputs)), inputs, parts, gated=gated, precise=precise
        )

    def __call__(
        self,
        x: Tensor,
        activation: Activation = Activation.IDENTITY,
        residual: Tensor | None = None,
    ) -> Tensor:
        if self._adapters and self._loras and (own := self._adapters.of_rows(x)) is not None:
            return self._ops.adapted_linear(x, self.packed, self._loras, own, activation, residual)
        return self._ops.linear(x, self.packed, activation, residual)


class Table:
    """An embedding that is no head."""

    def __init__(self, at: Scope, rows: int, width: int):
        self._ops, self.values = at.ops, rows * width
        self._packed = Linear(at.unadapted, width, rows).packed
        at.ops.prepare_table(self._packed)

    def __call__(self, ids: Tensor) -> Tensor:
        return self._ops.embed(self._packed, ids)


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
        scale: float | None = None,
        cap: float | None = None,
    ):
        """Embeddings are multiplied by `scale`, and logits softly held within `cap`."""
        self._ops, self._scale, self._cap = at.ops, scale, cap
        self._embedding, self._head = at.weights.embedding_and_head(
            at.name, (size, width), tied, head
        )
        self._subsets: dict[tuple[int, ...], Any] = {}
        # A cap can make a lower logit tie with the best, which a screen would not have computed.
        at.ops.prepare_head(self._head, screened and not cap)

    def embed(self, token_ids: Tensor) -> Tensor:
        x = self._ops.embed(self._embedding, token_ids)
        if self._scale:
            self._ops.scale(x, self._scale)
        return x

    def logits(self, x: Tensor, best: list[int] | None = None) -> Tensor:
        logits = self._ops.head(x, self._head, None if self._cap else best)
        if self._cap:
            self._ops.soft_cap(logits, self._cap)
        return logits

    def logits_of(self, x: Tensor, tokens: tuple[int, ...]) -> Tensor:
        """Of these tokens alone."""
        if tokens not in self._subsets:
            ids = torch.tensor(tokens, dtype=torch.int32, device=self._ops.device)
            self._subsets[tokens] = self._ops.take_outputs(self._head, ids)
        return self._ops.linear(x, self._subsets[tokens])
