"""AWQ: 4-bit codes with a zero for each group. Its scaling of inputs is folded into the weights."""

from dataclasses import dataclass

from tokenloom_model.backends.quantised import Matrix
from tokenloom_model.weights.quantised.module import Module
from tokenloom_model.weights.quantised.options import Options
from tokenloom_model.weights.quantised.packing import unpack, unpack_across, words_for
from tokenloom_model.weights.quantised.scheme import IntegerScheme, SchemeOf, shares

_INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)  # The outputs whose codes a word holds, from its low end.


@dataclass(frozen=True)
class Gemm(IntegerScheme):
    """A word holds one input's codes for eight outputs."""

    name = "awq gemm"

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        groups, words = self.groups(inputs), words_for(outputs, 4)
        codes, zeros = (
            unpack_across(module.take(part, ("I32",), (rows, words)), 4, _INTERLEAVED)[:outputs]
            for part, rows in (("qweight", inputs), ("qzeros", groups))
        )
        return self.matrix(codes, module.scales("scales", (groups, outputs)).T, zeros)


@dataclass(frozen=True)
class Gemv(IntegerScheme):
    """A word holds one output's codes for eight inputs. Rows of zeros and scales are padded."""

    name = "awq gemv"

    def read(self, module: Module, outputs: int, inputs: int) -> Matrix:
        groups, multiple = self.groups(inputs), {32: 4, 64: 2}.get(self.group, 1)
        words = shares(words_for(groups, 4), multiple) * multiple
        codes = unpack(module.take("qweight", ("I32",), (outputs, words_for(inputs, 4))), 4, inputs)
        zeros = unpack(module.take("qzeros", ("I32",), (outputs, words)), 4, groups)
        return self.matrix(codes, module.scales("scales", (outputs, 8 * words))[:, :groups], zeros)


_VERSIONS: dict[str, type[IntegerScheme]] = {"gemm": Gemm, "gemv": Gemv}


def read_options(options: Options) -> SchemeOf:
    options.refuse_if_set("rotation", "adapter")
    if options.values.get("backend") == "llm-awq":  # It packs its own way, whatever the version.
        raise options.refusal("backend", "which is not implemented")
    version = options.one_of(options.spelt("version", "format"), _VERSIONS, "gemm")

    def scheme(options: Options) -> IntegerScheme:
        bits = options.one_of(options.spelt("bits", "w_bit"), (4,), 4)
        group = options.group_size(options.spelt("group_size", "q_group_size"), 128)
        return _VERSIONS[version](bits, group)

    return options.with_overrides(scheme)
