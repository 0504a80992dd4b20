"""Variants that are not implemented, and damaged checkpoints, are refused with their cause."""

import json
import math
import re

import pytest
import torch

from tests.support import quantised_checkpoints as packers
from tests.support import tiny
from tests.support.engines import native_model
from tests.support.quantised_checkpoints import FORMATS, WEIGHTS, edit_tensors, save_quantised
from tokenloom.runtime.errors import FatalError
from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.loading import check_model
from tokenloom_model.settings import WorkerSettings

MODULE = "model.layers.1.mlp.down_proj"  # [128, 160]


def options(name, **changes):
    return FORMATS[name].options | changes


def weights(**stated):
    return packers.compressed("pack-quantized", None, **stated).options


def first(value):
    def change(tensor):
        tensor.view(-1)[0] = value
        return tensor

    return change


def first_byte(value):
    return lambda tensor: first(value)(tensor.view(torch.uint8)).view(tensor.dtype)


def assert_refused(folder, cause):
    with pytest.raises(FatalError, match=re.escape(cause)):
        native_model(folder, ReferenceOps())


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ("awq", "quantization_config is 'awq', but must be of type dict"),
        ({"bits": 4}, "quant_method is None"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq', which is not implemented; supported: aw"),
        ({"load_in_4bit": True}, "load_in_4bit is True"),
        (options("awq", bits=8), "bits is 8"),
        (options("awq", version="gemv_fast"), "version is 'gemv_fast'"),
        (options("awq", backend="llm-awq"), "backend is 'llm-awq'"),
        (options("gptq", bits=5), "bits is 5"),
        (options("gptq", bits="4"), "bits is '4', but must be of type int"),
        (options("gptq", group_size=0), "group_size is 0"),
        (options("gptq", checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (options("gptq", is_marlin_format=True), "is_marlin_format is True"),
        (options("gptq", pack_dtype="int16"), "pack_dtype is 'int16'"),
        (options("gptq", rotation="hadamard"), "rotation is 'hadamard'"),
        (options("gptq", dynamic={"+:(": {}}), "'(' is not valid"),
        (options("gptq", dynamic={".*": {"bits": 6}}), "dynamic..*.bits is 6"),
        (options("fp8-block", fmt="e5m2"), "fmt is 'e5m2'"),
        (options("fp8-block", weight_block_size=[128]), "weight_block_size is [128]"),
        (options("fp8-block", weight_scale_semantics="inverse"), "weight_scale_semantics is"),
        (options("w4", format="marlin-24"), "format is 'marlin-24'"),
        (options("w4", sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (options("w4", transform_config={"config_groups": {}}), "transform_config is"),
        (weights(num_bits=16), "group_0.weights.num_bits is 16"),
        (weights(strategy="group"), "weights.group_size is None"),
        (weights(strategy="token"), "weights.strategy is 'token'"),
        (weights(type="float", symmetric=False), "weights.symmetric is False"),
        (weights(type="float", num_bits=4, group_size=64), "weights.group_size is 64"),
    ],
)
def test_an_option_is_refused_by_name_without_the_weights(tmp_path, stated, cause):
    config = {"model_type": "llama", "quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FatalError, match=f"^config.json: .*{re.escape(cause)}"):
        check_model(tmp_path, WorkerSettings(1, "auto"))


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("awq", "qzeros", None, f"has no tensor {MODULE}.qzeros"),
        ("awq", "qweight", None, "qzeros is for quantised weights, but its module's are missing"),
        ("awq", "qweight", torch.t, "qweight has shape [16, 160]; config.json implies [160, 16]"),
        ("awq", "qweight", torch.Tensor.long, "qweight is I64, but must be I32"),
        ("awq", "scales", first(math.nan), "scales has a scale of nan"),
        ("awq", "scales", torch.Tensor.byte, "scales is U8, but must be F32"),
        ("awq", "g_idx", torch.zeros(160), f"does not use, such as {MODULE}.g_idx"),
        ("gptq", "scales", first(-math.inf), "scales has a scale of inf"),
        ("gptq", "scales", lambda scales: scales[:1], "scales has shape [1, 128]"),
        ("gptq", "bias", torch.ones(128), "bias is not zeros"),
        ("gptq", "weight", torch.ones(128, 160), f"does not use, such as {MODULE}.weight"),
        ("gptq", "g_idx", first(1), "g_idx does not put the inputs in groups of 128"),
        ("gptq-act-order", "g_idx", first(-1), "g_idx does not put the inputs in groups of 64"),
        ("gptq-act-order", "g_idx", first(3), "g_idx does not put the inputs in groups of 64"),
        ("gptq-act-order", "g_idx", None, f"has no tensor {MODULE}.g_idx"),
        ("w4", "weight_shape", first(64), "weight_shape is [64, 160]; config.json implies [128,"),
        ("w4-act-order", "weight_g_idx", None, f"has no tensor {MODULE}.weight_g_idx"),
        ("w8", "weight_zero_point", None, f"has no tensor {MODULE}.weight_zero_point"),
        ("int8-channel", "weight", torch.Tensor.half, "but its module's are F16"),
        ("fp8-tensor", "weight_scale", None, f"has no tensor {MODULE}.weight_scale"),
        ("fp8-tensor", "weight_scale", first(1e37), "weight_scale has a scale of 1e+37"),
        ("fp8-block", "weight", first_byte(0x7F), "weight has a value that is NaN"),
        ("fp8-block", "weight", first_byte(0xFF), "weight has a value that is NaN"),
        ("fp8-block", "weight", lambda w: w.view(torch.float8_e5m2), "weight is F8_E5M2"),
        ("mxfp4", "weight_scale", first(0xFF), "so weights would not be finite"),
        ("mxfp4", "weight_scale", first(0xFE), "so weights would not be finite"),
        ("nvfp4", "weight_scale", first_byte(0x7F), "weight_scale has a scale of nan"),
        ("nvfp4", "weight_scale", lambda s: s.view(torch.uint8), "weight_scale is U8, but must"),
        ("nvfp4", "weight_global_scale", first(0), "weight_global_scale is not positive"),
        ("nvfp4", "weight_global_scale", first(1e-37), "so weights would not be finite"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(tmp_path, name, part, change, cause):
    save_quantised(tmp_path, name)
    edit_tensors(tmp_path, {f"{MODULE}.{part}": change})
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize("part", ["weight", "weight_zero_point"])
@pytest.mark.parametrize("value", [-9, 8])
def test_a_code_or_a_zero_that_is_stored_as_a_byte_must_fit_its_bits(tmp_path, part, value):
    save_quantised(tmp_path, packers.integers(4, 32, symmetric=False, packed=False))
    edit_tensors(tmp_path, {f"{MODULE}.{part}": first(value)})
    assert_refused(tmp_path, f"{MODULE}.{part} has a value that does not fit 4 bits")


@pytest.mark.parametrize(
    ("name", "stated", "cause"),
    [
        ("gptq", options("gptq", bits=8), "qweight has shape [16, 128]; config.json implies [32,"),
        ("gptq", options("gptq", group_size=64), "qzeros has shape [1, 16]"),
        ("gptq", options("awq"), "qweight has shape [16, 128]; config.json implies [128, 16]"),
        ("w4", options("w4", config_groups={}), "in which no target is model.layers.0."),
    ],
)
def test_options_that_are_not_those_of_the_tensors_are_refused(tmp_path, name, stated, cause):
    save_quantised(tmp_path, name)
    tiny.edit_json(tmp_path / "config.json", quantization_config=stated)
    assert_refused(tmp_path, cause)


def test_a_square_conv1d_is_refused_where_its_layout_is_not_defined(tmp_path):
    floats = dict.fromkeys(["c_attn", "c_fc", "mlp.c_proj"])
    save_quantised(tmp_path, "fp8-tensor", "gpt2", floats)
    assert_refused(tmp_path, "h.0.attn.c_proj is a Conv1D")


def test_a_cut_file_is_refused(tmp_path):
    save_quantised(tmp_path, "awq")
    path = tmp_path / WEIGHTS
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(tmp_path, f"cannot read {path}")
