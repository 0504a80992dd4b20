"""One projection's tensors become a matrix that has their values and that the kernels can take."""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

from tests.support import quantised_checkpoints as packers
from tests.support.quantised_checkpoints import FORMATS, write_tensors
from tokenloom_model.backends.quantised import Blocks, Float8, Groups, dense
from tokenloom_model.weights.base import LinearSpec, Projection
from tokenloom_model.weights.quantised.checkpoint import QuantisedWeights
from tokenloom_model.weights.quantised.methods import read_quantisation

SAMPLES = Path(__file__).parents[3] / "data" / "quantised"  # From scripts/quantised_samples.py.
LIBRARIES = (
    *("auto-gptq-0.7.1", "autoawq-0.2.9", "gptqmodel-7.7.0", "transformers-5.27.1"),
    *("compressed-tensors-0.12.2", "compressed-tensors-0.21.0"),
)
WIDENED = {"gptq-groups-of-16", "w4-groups-of-16", "mxfp8", "nvfp4"}


def samples():
    for library in LIBRARIES:
        with safe_open(SAMPLES / f"{library}.safetensors", "pt") as file:
            for case, facts in json.loads(file.metadata()["cases"]).items():
                keys = [key for key in file.keys() if key.startswith(f"{case}/")]  # noqa: SIM118
                tensors = {key.partition("/")[2]: file.get_tensor(key) for key in keys}
                yield pytest.param(case, tensors, facts, id=f"{library}/{case}")


def read(folder, options, tensors, outputs, inputs):
    """What a back end is given."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": options}))
    write_tensors(folder, {f"proj.{part}": tensor for part, tensor in tensors.items()})
    ops = SimpleNamespace(device="cpu", prepare_linear=lambda parts, *_: parts)
    weights = QuantisedWeights(folder, ops, lambda done, total: None, read_quantisation(folder))
    (matrix,) = weights.linear(LinearSpec("proj", inputs, (Projection("proj", outputs, False),)))
    weights.finish()
    assert_fit_for_kernels(matrix, outputs, inputs)
    return matrix


def assert_fit_for_kernels(matrix, outputs, inputs):
    def assert_is(tensor, dtype, *shape):
        assert (tensor.dtype, tensor.shape, tensor.is_contiguous()) == (dtype, shape, True)

    assert tuple(matrix.shape) == (outputs, inputs)
    if isinstance(matrix, Groups):
        assert matrix.bits in (4, 8)
        assert matrix.size in range(32, inputs + 32, 32)
        groups = -(-inputs // matrix.size)
        assert_is(matrix.codes, torch.uint8, outputs, inputs)
        assert_is(matrix.scales, torch.float32, outputs, groups)
        assert matrix.codes.max().item() < 2**matrix.bits
        if matrix.zeros is not None:
            assert_is(matrix.zeros, torch.uint8, outputs, groups)
            assert matrix.zeros.max().item() < 2**matrix.bits
        if matrix.order is not None:
            assert_is(matrix.order, torch.int32, inputs)
            assert sorted(matrix.order.tolist()) == list(range(inputs))
    elif isinstance(matrix, Float8):
        assert_is(matrix.values, torch.float8_e4m3fn, outputs, inputs)
        assert_is(matrix.scales, torch.float32, outputs, -(-inputs // 128))
    elif isinstance(matrix, Blocks):
        assert_is(matrix.data, torch.uint8, outputs, inputs // 32 * 17)


def random_weight(outputs, inputs):
    torch.manual_seed(0)
    return torch.randn(outputs, inputs)


@pytest.mark.parametrize(("case", "tensors", "facts"), list(samples()))
def test_what_a_real_library_packed_has_its_values_to_the_bit(tmp_path, case, tensors, facts):
    matrix = read(tmp_path, facts["options"], tensors, 32, 256)
    values = (dense(matrix) + 0.0).contiguous().numpy()  # The sum makes -0 into 0.
    assert hashlib.sha256(values).hexdigest() == facts["sha256"]
    assert isinstance(matrix, torch.Tensor) == (case in WIDENED)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(8, 32), (136, 160), (136, 1056)])  # The last is two pieces.
def test_short_last_groups_and_blocks_keep_their_values(tmp_path, caplog, name, shape):
    tensors, expected = FORMATS[name].pack(random_weight(*shape))
    matrix = read(tmp_path, FORMATS[name].options, tensors, *shape)
    assert torch.equal(dense(matrix), expected)
    assert isinstance(matrix, torch.Tensor) == (name in WIDENED)
    assert ("1 matrices are widened" in caplog.text) == (name in WIDENED)


@pytest.mark.parametrize("group", [-1, 20, 32])
@pytest.mark.parametrize("bits", range(1, 9))
def test_the_padding_of_rows_that_fill_no_whole_word_is_dropped(tmp_path, bits, group):
    kind = packers.integers(bits, group, symmetric=False)
    tensors, expected = kind.pack(random_weight(13, 75))
    assert torch.equal(dense(read(tmp_path, kind.options, tensors, 13, 75)), expected)


def test_symmetric_groups_in_order_carry_no_zeros_and_no_order(tmp_path):
    kind = packers.gptq(4, 32, reordered=False)
    tensors, _ = kind.pack(random_weight(8, 64))
    matrix = read(tmp_path, kind.options | {"desc_act": True}, tensors, 8, 64)
    assert (matrix.bits, matrix.zeros, matrix.order) == (4, None, None)


def test_symmetric_gptq_with_the_zeros_of_format_2_is_read_under_the_name_of_format_1(tmp_path):
    tensors, expected = packers.pack_gptq(random_weight(8, 64), 4, 32, less=0)
    assert torch.equal(dense(read(tmp_path, packers.gptq(4, 32).options, tensors, 8, 64)), expected)


def test_a_scale_may_be_negative_or_0(tmp_path):
    tensors, expected = FORMATS["gptq"].pack(random_weight(8, 128))
    signs = torch.tensor([-1, 0, 1, -1, 1, 1, 0, -1])
    tensors["scales"] *= signs
    matrix = read(tmp_path, FORMATS["gptq"].options, tensors, 8, 128)
    assert torch.equal(dense(matrix), expected * signs[:, None])


@pytest.mark.parametrize("name", ["gptq", "w4"])
def test_inputs_are_in_order_where_g_idx_is_absent_or_was_never_filled(tmp_path, name):
    tensors, expected = FORMATS[name].pack(random_weight(8, 256))
    if tensors.pop("g_idx", None) is None:
        tensors["weight_g_idx"] = torch.full((256,), -1, dtype=torch.int32)
    assert torch.equal(dense(read(tmp_path, FORMATS[name].options, tensors, 8, 256)), expected)
