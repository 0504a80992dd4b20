"""Runs a plan as one flat batch through a native model and its paged cache."""

from functools import partial
from typing import Any

import torch

from tokenloom_model.backends.ops import Ops
from tokenloom_model.models.base import CausalModel
from tokenloom_model.runners.bound import BoundDecoder
from tokenloom_model.runners.chunks import flatten, tails
from tokenloom_model.scheduling.plan import Plan, Runner
from tokenloom_model.scheduling.queries import Reading


class _Pass:
    def __init__(self, model: CausalModel, ops: Ops[Any, Any], bound: BoundDecoder):
        self._ops = ops
        self._bound = bound
        self._forward = ops.compile(partial(model.forward, attention=bound.attention))

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Reading]:
        self._bound.copy_blocks(plan)
        kept = tails(plan.chunks)
        hidden = self._forward(flatten(plan.chunks, self._bound.device, kept))
        return self._bound.read(plan, hidden, kept)


class _RoughPass(_Pass):
    def run(self, plan: Plan) -> list[Reading]:
        with self._ops.roughly():
            return super().run(plan)


class PagedRunner(_Pass):
    """`rough` runs the model's int8 copy on the same cache, so what it writes must be redone."""

    def __init__(self, model: CausalModel, ops: Ops[Any, Any], blocks: int):
        super().__init__(model, ops, BoundDecoder(model, ops, blocks))
        self.rough: Runner | None = _RoughPass(model, ops, self._bound) if ops.has_rough else None
