"""MXFP4 and NVFP4 of compressed-tensors and gpt-oss: E2M1 values, two neighbours to a byte."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.quantised import GROUP_UNIT, Blocks, Matrix
from tokenloom_model.weights.quantised.module import EXPONENTS, Module
from tokenloom_model.weights.quantised.options import Options
from tokenloom_model.weights.quantised.packing import row_pieces, unpack
from tokenloom_model.weights.quantised.scheme import Scheme, SchemeOf, widen

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)  # By byte: [256, 2]


@dataclass(frozen=True)
class _Fp4(Scheme):
    unit = GROUP_UNIT

    def pairs(self, module: Module, outputs: int, inputs: int) -> Tensor:
        if inputs % self.group:
            raise module.fault("weight_packed", f"has {inputs} inputs, in groups of {self.group}")
        return module.take("weight_packed", ("U8",), (outputs, inputs // 2))


@dataclass(frozen=True)
class MxFp4(_Fp4):
    """Groups of 32, each scaled by a power of two."""

    name = "mxfp4"

    def held_bytes(self, values: int) -> int:
        return values * 17 // 32

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        pairs, groups = self.pairs(module, outputs, inputs), self.groups(inputs)
        exponents = module.take("weight_scale", EXPONENTS, (outputs, groups))
        # GGUF's block is the exponent, then 16 bytes that each hold values n and n + 16.
        blocks = np.empty((outputs, groups, 17), np.uint8)
        blocks[..., 0] = exponents.view(torch.uint8).numpy()
        module.check_scales("weight_scale", torch.tensor(blocks[..., 0].max() - 127.0).exp2())
        for rows in row_pieces(outputs, inputs):
            codes = unpack(pairs[rows], 4, inputs).numpy().view("<u8").reshape(-1, 4)
            joined = np.empty((len(codes), 2), "<u8")
            for half in range(2):
                joined[:, half] = codes[:, half] | codes[:, half + 2] << 4
            blocks[rows, :, 1:] = joined.view(np.uint8).reshape(-1, groups, 16)
        return Blocks("MXFP4", torch.from_numpy(blocks).flatten(1), inputs)


@dataclass(frozen=True)
class NvFp4(_Fp4):
    """Groups of 16, each with an E4M3 scale that is divided by one for the whole matrix."""

    name = "nvfp4"

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        pairs = self.pairs(module, outputs, inputs).numpy()
        scales = module.scales("weight_scale", (outputs, self.groups(inputs)))
        if not (divisor := module.scales("weight_global_scale", (1, 1))) > 0:
            raise module.fault("weight_global_scale", "is not positive")
        module.check_scales("weight_global_scale", scales := scales / divisor)
        values = np.empty((*pairs.shape, 2), np.float32)
        for rows in row_pieces(outputs, inputs):
            np.take(_PAIRS, pairs[rows], axis=0, out=values[rows], mode="wrap")
        return widen(torch.from_numpy(values).flatten(1), self.group, scales)


def read_options(options: Options) -> SchemeOf:
    """Of the method `mxfp4`, which has none that change the weights."""
    return lambda module: MxFp4(4, GROUP_UNIT)
