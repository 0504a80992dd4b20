"""`fp8` and `fbgemm_fp8`: E4M3 values, with a scale for a matrix, for an output or for a block."""

import math
from dataclasses import dataclass

from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.weights.quantised.module import EXPONENTS, FLOAT_SCALES, Module
from tokenloom_model.weights.quantised.options import Options
from tokenloom_model.weights.quantised.scheme import (
    WHOLE,
    Float8Scheme,
    SchemeOf,
    for_each_output,
    shares,
)


@dataclass(frozen=True)
class Fp8(Float8Scheme):
    name = "fp8"

    height: int  # The outputs that share a scale.

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        values = module.float8(outputs, inputs)
        shape = shares(outputs, self.height), self.groups(inputs)
        scales = module.scales(_scale_name(module), shape, (*FLOAT_SCALES, *EXPONENTS))
        return self.matrix(values, for_each_output(scales, self.height, outputs))


def _scale_name(module: Module) -> str:
    """Either multiplies the values: `_inv` is the inverse of what the weights were scaled by."""
    return "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"


def read_options(options: Options) -> SchemeOf:
    options.refuse_if_set("weight_scale_semantics")  # GPTQModel's, whose scales divide.
    options.one_of(options.spelt("fmt", "format"), ("e4m3", "float8_e4m3fn"), "e4m3")
    if options.values.get("weight_block_size") is not None:
        height, width = options.block_size("weight_block_size")
        return lambda module: Fp8(8, width, height)

    def scheme_of(module: Module) -> Fp8:
        scale = module.unread.get(_scale_name(module))
        return Fp8(8, WHOLE, WHOLE if scale and math.prod(scale.shape) == 1 else 1)

    return scheme_of
