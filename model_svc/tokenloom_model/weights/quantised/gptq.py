"""GPTQ: codes of 2, 3, 4 or 8 bits, packed along the inputs, whose groups may be scattered."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.weights.quantised.module import Module
from tokenloom_model.weights.quantised.options import Options
from tokenloom_model.weights.quantised.packing import unpack, words_for
from tokenloom_model.weights.quantised.scheme import WHOLE, IntegerScheme, SchemeOf

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Gptq(IntegerScheme):
    name = "gptq"

    zeros_less_one: bool
    symmetric: bool
    reordered: bool

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        groups, bits = self.groups(inputs), self.bits
        words = module.take("qweight", ("I32",), (words_for(inputs, bits), outputs))
        zeros = module.take("qzeros", ("I32",), (groups, words_for(outputs, bits)))
        scales = module.scales("scales", (groups, outputs))
        order = None
        if "g_idx" in module or (self.reordered and groups > 1):
            group_of = module.take("g_idx", ("I32", "I64"), (inputs,))
            order = module.order("g_idx", group_of, inputs if self.group == WHOLE else self.group)
        codes = unpack(words.T, bits, inputs)
        return self.matrix(codes, scales.T, self._zeros(zeros, outputs).T, order)

    def _zeros(self, words: Tensor, outputs: int) -> Tensor:
        zeros = unpack(words, self.bits, outputs)
        # A symmetric zero is the middle code. Some files store it so under the name of format 1.
        middle = self.symmetric and (zeros.numpy() == 2 ** (self.bits - 1)).all()
        if middle or not self.zeros_less_one:
            return zeros
        if self.bits == 3:
            return (zeros + 1) & 7
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbour.
        return unpack(words + _ONE_IN_EACH_FIELD[self.bits], self.bits, outputs)


def read_options(options: Options) -> SchemeOf:
    options.refuse_if_set("is_marlin_format", "rotation", "adapter")
    layout = options.one_of(
        options.spelt("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq"
    )

    def scheme(options: Options) -> Gptq:
        options.one_of("pack_dtype", ("int32",), "int32")
        return Gptq(
            bits=options.one_of("bits", (2, 3, 4, 8), 0),
            group=options.group_size("group_size", 128),
            zeros_less_one=layout == "gptq",
            symmetric=options.get("sym", True),
            reordered=options.get("desc_act", False),
        )

    return options.with_overrides(scheme)
