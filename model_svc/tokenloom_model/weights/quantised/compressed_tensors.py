"""compressed-tensors, as llm-compressor writes it: each group of modules has its own scheme."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.weights.quantised.fp4 import MxFp4, NvFp4
from tokenloom_model.weights.quantised.fp8 import Fp8
from tokenloom_model.weights.quantised.module import Module, Shape, layouts
from tokenloom_model.weights.quantised.options import Options
from tokenloom_model.weights.quantised.packing import unpack, words_for
from tokenloom_model.weights.quantised.scheme import (
    WHOLE,
    IntegerScheme,
    Scheme,
    SchemeOf,
    for_each_output,
    shares,
)

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("mxfp4-pack-quantized", "nvfp4-pack-quantized", "mixed-precision"),
)
_EMBEDDINGS = ("embed_tokens", "wte")


@dataclass(frozen=True)
class Integers(IntegerScheme):
    """Signed codes and zeros. Packed in words, they are stored plus 2 ** (bits - 1)."""

    name = "compressed-tensors int"

    height: int  # The outputs that share a scale.
    symmetric: bool
    reordered: bool

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        if "weight_packed" in module:
            words = module.take("weight_packed", ("I32",), (outputs, words_for(inputs, self.bits)))
            codes = unpack(words, self.bits, inputs)
        else:
            codes = self._unsigned(module, "weight", (outputs, inputs))
        if "weight_shape" in module:
            stated = module.take("weight_shape", ("I64", "I32"), (2,)).tolist()
            if stated != (implied := [outputs, inputs]):
                raise module.fault("weight_shape", f"is {stated}; config.json implies {implied}")
        shape = shares(outputs, self.height), self.groups(inputs)
        scales = for_each_output(module.scales("weight_scale", shape), self.height, outputs)
        zeros = None
        if "weight_zero_point" in module or not self.symmetric:
            zeros = for_each_output(self._zeros(module, *shape), self.height, outputs)
        return self.matrix(codes, scales, zeros, self._order(module, inputs))

    def _unsigned(self, module: Module, part: str, *shapes: Shape) -> Tensor:
        signed = module.take(part, ("I8",), *shapes)
        codes: Tensor = signed.view(torch.uint8) + 2 ** (self.bits - 1)
        if self.bits < 8 and codes.numpy().max() >= 2**self.bits:
            raise module.fault(part, f"has a value that does not fit {self.bits} bits")
        return codes

    def _zeros(self, module: Module, rows: int, groups: int) -> Tensor:
        part = "weight_zero_point"
        if part in module and module.unread[part].dtype == "I32":  # Packed along the outputs.
            words = module.take(part, ("I32",), (words_for(rows, self.bits), groups))
            return unpack(words.T, self.bits, rows).T
        return self._unsigned(module, part, *layouts(rows, groups))

    def _order(self, module: Module, inputs: int) -> Tensor | None:
        if not (self.reordered or "weight_g_idx" in module):
            return None
        group_of = module.take("weight_g_idx", ("I32", "I64"), (inputs,))
        if (group_of == -1).all():  # As it is made, before calibration fills it.
            return None
        return module.order("weight_g_idx", group_of, inputs if self.group == WHOLE else self.group)


def _scheme(weights: Options) -> Scheme:
    weights.refuse_if_set("dynamic")
    is_float = weights.one_of("type", ("int", "float"), "int") == "float"
    bits = weights.one_of("num_bits", (4, 8) if is_float else range(1, 9), 8)
    if not (symmetric := weights.get("symmetric", True)) and is_float:
        raise weights.refusal("symmetric", "which is not implemented for floats")
    if is_float and bits == 4:
        group = weights.one_of("group_size", (16, 32), 0)
        return (NvFp4 if group == 16 else MxFp4)(bits, group)
    height, group = _block(weights)
    if is_float:
        return Fp8(bits, group, height)
    reordered = group != WHOLE and weights.values.get("actorder") in (True, "group", "dynamic")
    return Integers(bits, group, height, symmetric, reordered)


def _block(weights: Options) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    implied = {None: "tensor", WHOLE: "channel"}.get(weights.optional("group_size", int), "group")
    strategy = weights.one_of("strategy", ("tensor", "channel", "group", "block"), implied)
    if strategy == "block":
        return weights.block_size("block_structure")
    if strategy == "group":
        return 1, weights.size("group_size")
    return (1 if strategy == "channel" else WHOLE), WHOLE


def read_options(options: Options) -> SchemeOf:
    options.refuse_if_set("transform_config", "moe_sparsity_config")
    # With `dense`, it only notes how many of the weights happen to be 0.
    options.section("sparsity_config").one_of("format", ("dense",), "dense")
    groups = options.section("config_groups")
    targets: dict[str, Scheme] = {}
    patterns: dict[str, re.Pattern[str]] = {}
    for group in map(groups.section, groups.values):
        if not (weights := group.section("weights")).values:
            continue  # It quantises only activations.
        (group if group.values.get("format") else options).one_of("format", _FORMATS, "")
        scheme = _scheme(weights)
        for target in map(str, group.optional("targets", list) or []):
            targets[target] = scheme
            if target.startswith("re:"):
                patterns[target] = group.pattern("targets", target.removeprefix("re:"))

    def scheme_of(module: Module) -> Scheme:
        """As in the library, a name wins over a pattern, and that over a class."""
        names = module.spellings
        matches = [name for name in names if name in targets]
        matches += [text for text in sorted(patterns) if any(map(patterns[text].match, names))]
        kind = "Embedding" if module.name in _EMBEDDINGS else "Linear"
        matches += [name for name in targets if name.endswith(kind)]
        if not matches:
            raise options.refusal("config_groups", f"in which no target is {module.key}")
        return targets[matches[0]]

    return scheme_of
