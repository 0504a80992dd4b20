"""How a module was quantised, and the matrix that its codes and scales make."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.quantised import FLOAT8_GROUP, GROUP_UNIT, Float8, Groups, Matrix
from tokenloom_model.weights.quantised.module import Module

WHOLE = -1  # In place of a number of inputs or outputs that share a scale: all of them.


@dataclass(frozen=True)
class Scheme(ABC):
    """`name` and the fields' values are hashed with the tensors, so fingerprints depend on them."""

    name: ClassVar[str]
    unit: ClassVar[int]  # The kernels take groups that are a multiple of this.

    bits: int
    group: int  # The inputs that share a scale.

    @abstractmethod
    def read(self, module: Module, outputs: int, inputs: int) -> Matrix: ...

    @property
    def widened(self) -> bool:
        return self.group != WHOLE and self.group % self.unit != 0

    def held_bytes(self, values: int) -> int:
        """About what the CPU kernels keep, with a float32 scale and a zero for each group."""
        if self.widened:
            return 4 * values
        scales = 0 if self.group == WHOLE else 5 * (values // self.group)
        return values // (2 if self.bits <= 4 else 1) + scales

    def groups(self, inputs: int) -> int:
        return shares(inputs, self.group)


SchemeOf = Callable[[Module], Scheme]


@dataclass(frozen=True)
class IntegerScheme(Scheme):
    unit = GROUP_UNIT

    def matrix(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None = None
    ) -> Matrix:
        """As in `Groups`, but `codes` are in the inputs' own order and have `self.bits` bits."""
        if zeros is None:
            zeros = torch.full(scales.shape, 2 ** (self.bits - 1), dtype=torch.uint8)
        if order is not None:
            codes = torch.from_numpy(np.take(codes.numpy(), order.long().numpy(), 1, mode="wrap"))
        if self.widened:
            values = widen(codes.float(), self.group, scales, zeros)
            return values if order is None else values[:, order.argsort()]
        bits = 4 if self.bits <= 4 else 8
        size = shares(codes.shape[1], GROUP_UNIT) * GROUP_UNIT
        size = size if self.group == WHOLE else min(size, self.group)
        symmetric = (zeros.numpy() == 2 ** (bits - 1)).all()
        offsets = None if symmetric else zeros.contiguous()
        return Groups(bits, size, codes, scales.contiguous(), offsets, order)


@dataclass(frozen=True)
class Float8Scheme(Scheme):
    unit = FLOAT8_GROUP

    def matrix(self, values: Tensor, scales: Tensor) -> Matrix:
        """`scales` is [outputs, groups]."""
        if self.widened:
            return widen(values.float(), self.group, scales)
        starts = torch.arange(0, values.shape[1], FLOAT8_GROUP)
        group = values.shape[1] if self.group == WHOLE else self.group
        return Float8(values, scales.index_select(1, starts // group))


def shares(count: int, size: int) -> int:
    """How many groups of `size` cover `count`."""
    return 1 if size == WHOLE else math.ceil(count / size)


def for_each_output(blocks: Tensor, height: int, outputs: int) -> Tensor:
    """Repeats the rows of scales or zeros that `height` outputs share."""
    if height == 1:
        return blocks
    return blocks.index_select(0, torch.arange(outputs) // (outputs if height == WHOLE else height))


def widen(values: Tensor, group: int, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """Makes float32 codes into weights, in place."""
    full, rest = divmod(values.shape[1], group)
    pieces = [(values[:, : full * group].view(len(values), full, group), slice(full))]
    pieces += [(values[:, None, -rest:], slice(full, None))] if rest else []
    for piece, groups in pieces:
        if zeros is not None:
            piece -= zeros[:, groups, None].float()
        piece *= scales[:, groups, None]
    return values
