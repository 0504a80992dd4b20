"""A native model bound to a paged cache: what its runners have in common."""

from typing import Any, Protocol

from torch import Tensor

from tokenloom_model.backends.ops import AttentionSpec, CacheShape, Ops
from tokenloom_model.runners.chunks import indices, read_chunks
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Plan
from tokenloom_model.scheduling.queries import Reading


class Decoder(Protocol):
    attention_specs: list[AttentionSpec]

    @property
    def cache_shape(self) -> CacheShape: ...

    def logits(self, hidden: Tensor, best: list[int] | None = None) -> Tensor: ...


class BoundDecoder:
    def __init__(self, model: Decoder, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._readout = Readout(ops)
        self._cache = ops.new_cache(model.cache_shape, blocks)
        self.device = ops.device
        self.attention = [
            ops.prepare_attention(spec, self._cache, layer)
            for layer, spec in enumerate(model.attention_specs)
        ]

    def copy_blocks(self, plan: Plan) -> None:
        for source, target in plan.copies:
            self._cache[target] = self._cache[source]

    def read(self, plan: Plan, hidden: Tensor, kept: list[int] | None = None) -> list[Reading]:
        """`hidden` is [tokens, width], for the plan's chunks, or what is `kept` of them."""

        def logits_of(rows: list[int], best: list[int] | None) -> Tensor:
            return self._model.logits(hidden.index_select(0, indices(rows, self.device)), best)

        return read_chunks(self._readout, plan.chunks, logits_of, kept)
