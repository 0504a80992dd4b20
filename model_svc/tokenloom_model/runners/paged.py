"""Runs a plan as one flat batch through a native model and its paged cache."""

from typing import Any

import torch
from torch import Tensor

from tokenloom_model.kernels.ops import Ops
from tokenloom_model.models.base import CausalModel
from tokenloom_model.runners.chunks import flatten, indices, read_chunks
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Plan
from tokenloom_model.scheduling.queries import Reading


class PagedRunner:
    def __init__(self, model: CausalModel, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._device = ops.device
        self._readout = Readout(ops)
        self._cache = ops.new_cache(model.cache_shape, blocks)
        self._attention = [
            ops.prepare_attention(spec, self._cache, layer)
            for layer, spec in enumerate(model.attention_specs)
        ]

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        for source, target in plan.copies:
            self._cache[target] = self._cache[source]
        batch = flatten(plan.chunks, self._device)
        hidden = self._model.forward(batch, self._attention)  # [tokens, width]

        def logits_of(rows: list[int]) -> Tensor:
            return self._model.logits(hidden.index_select(0, indices(rows, self._device)))

        return read_chunks(self._readout, plan.chunks, logits_of)
