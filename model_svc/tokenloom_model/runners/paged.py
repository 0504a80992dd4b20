"""Runs a plan as one flat batch through a native model and its paged cache."""

from typing import Any

import torch

from tokenloom_model.kernels.ops import Ops
from tokenloom_model.models.base import CausalModel
from tokenloom_model.runners.bound import BoundDecoder
from tokenloom_model.runners.chunks import flatten
from tokenloom_model.scheduling.plan import Plan
from tokenloom_model.scheduling.queries import Reading


class PagedRunner:
    def __init__(self, model: CausalModel, ops: Ops[Any, Any], blocks: int):
        self._model = model
        self._bound = BoundDecoder(model, ops, blocks)

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        self._bound.copy_blocks(plan)
        batch = flatten(plan.chunks, self._bound.device)
        return self._bound.read(plan, self._model.forward(batch, self._bound.attention))
