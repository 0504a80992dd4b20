"""Writes tests/data/quantised: one small projection in each scheme, packed by a real library.

    pip install --no-deps --target LIBS compressed-tensors loguru accelerate
    PYTHONPATH=LIBS python scripts/quantised_samples.py compressed-tensors

The argument is a key of `CASES`. Inputs in act-order need compressed-tensors 0.12.

A file is named after its library and version. For each case, it holds the library's tensors, its
options, and a hash of the float32 weights that those tensors stand for. No library is a dependency.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "tests" / "data" / "quantised"
OUTPUTS, INPUTS = 32, 256


def skip_initialisers(*packages):
    """They import model classes that current transformers no longer has."""
    for name in packages:
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def rounded(linear, bits, group, sym, reordered=False):
    """Rounds `linear` in place. Returns its scales and zeros, [outputs, groups], and g_idx."""
    weight, top = linear.weight.data, 2**bits - 1
    group = weight.shape[1] if group == -1 else group
    g_idx = (torch.randperm if reordered else torch.arange)(weight.shape[1]) // group
    grouped = weight[:, g_idx.argsort()].unflatten(1, (-1, group))
    low, high = grouped.amin(2).clamp(max=0), grouped.amax(2).clamp(min=0)
    scales = ((2 * torch.maximum(high, -low) if sym else high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round()
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, top)
    weight.copy_(scales[:, g_idx] * (codes - zeros[:, g_idx]))
    return scales, zeros, g_idx.int()


def autoawq(linear, version, group):
    skip_initialisers("awq", "awq.models", "awq.modules", "awq.modules.linear", "awq.utils")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.modules.linear.gemv import WQLinear_GEMV

    scales, zeros, _ = rounded(linear, 4, group, sym=False)
    if version == "gemm":
        packed = WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T, zeros.T)
    else:
        packed = WQLinear_GEMV.from_linear(linear, 4, group, False, scales, zeros)
    options = AwqConfig(q_group_size=group, version=version).to_transformers_dict()
    return packed.state_dict(), options, linear.weight.data


def auto_gptq(linear, bits, group, sym, reordered=False):
    skip_initialisers("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    linear.weight.data[:, ::8] = -linear.weight.data.max() / 2  # It cannot store a zero of 0.
    parameters = rounded(linear, bits, group, sym, reordered)
    packed = QuantLinear(bits, group, linear.in_features, linear.out_features, bias=True)
    packed.pack(linear, *parameters)
    options = {"quant_method": "gptq", "bits": bits, "group_size": group}
    options |= {"sym": sym, "desc_act": reordered}
    return packed.half().state_dict(), options, linear.weight.data


def gptqmodel(linear, bits, group, layout, sym=False, reordered=False):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear.weight.data[3].abs_()  # Its zeros are 0, which format 1 stores as -1.
    parameters = rounded(linear, bits, group, sym, reordered)
    config = QuantizeConfig(
        bits=bits,
        group_size=group,
        sym=sym,
        desc_act=reordered,
        format=layout,
        offload_to_disk=False,
    )
    packed = TorchLinear(bits, group, sym, reordered, linear.in_features, linear.out_features)
    packed.pack_original(linear, *parameters)
    if layout == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    return packed.state_dict(), config.to_dict() | {"meta": {}}, linear.weight.data


def compressed_tensors(linear, layout, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        fake_quantize,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({"proj": linear})
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    args, weight, extra = linear.quantization_scheme.weights, linear.weight.data, {}
    ordered = weight
    if hasattr(linear, "weight_g_idx"):
        linear.weight_g_idx.data = (torch.randperm(weight.shape[1]) // args.group_size).int()
        extra["g_idx"], ordered = linear.weight_g_idx, weight[:, linear.weight_g_idx.argsort()]
    if hasattr(linear, "weight_global_scale"):
        linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        extra["global_scale"] = linear.weight_global_scale.data
    rows, columns = (*linear.weight_scale.shape, 1)[:2]
    blocks = ordered.view(rows, len(weight) // rows, columns, -1)
    low, high = (end((1, 3)).view(linear.weight_scale.shape) for end in (blocks.amin, blocks.amax))
    scale, zero = calculate_qparams(low, high, args, extra.get("global_scale"))
    linear.weight_scale.data, linear.weight_zero_point.data = scale, zero
    expected = fake_quantize(weight, scale, zero, args, **extra)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=layout)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text("{}")
        compressor.update_config(folder)
        options = json.loads(path.read_text())["quantization_config"]
    return model.proj.state_dict(), options, expected


def transformers_fp8(linear, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantiser = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    tensors = Fp8Quantize(quantiser).convert({"proj.weight": linear.weight.data})
    expected = Fp8Dequantize(quantiser)._dequantize_one(*tensors.values(), torch.float32)
    tensors = {name.removeprefix("proj."): tensor for name, tensor in tensors.items()}
    return tensors, quantiser.quantization_config.to_dict(), expected


def compressed_tensors_cases():
    packed = partial(compressed_tensors, layout="pack-quantized", num_bits=4)
    skewed = partial(packed, symmetric=False)
    if importlib.metadata.version("compressed-tensors").startswith("0.12."):
        return {"actorder": partial(skewed, group_size=64, actorder="group")}  # Dropped since.
    int8 = partial(compressed_tensors, layout="int-quantized")
    fp8 = partial(compressed_tensors, layout="float-quantized", type="float")
    block = {"strategy": "block", "block_structure": [16, 128]}
    mx = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    nv = {"group_size": 16, "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
    return {
        "w4": partial(packed, group_size=128),
        "w4-zeros": partial(skewed, group_size=32),
        "w4-groups-of-16": partial(skewed, group_size=16),
        "w4-block": partial(skewed, **block),
        "w4-naive": partial(skewed, layout="naive-quantized", group_size=64),
        **{f"w{n}-zeros": partial(skewed, num_bits=n, strategy="channel") for n in (3, 6, 8)},
        "int8-channel": partial(int8, strategy="channel"),
        "int8-tensor-zeros": partial(int8, strategy="tensor", symmetric=False),
        "fp8-tensor": partial(fp8, layout="naive-quantized", strategy="tensor"),
        "fp8-channel": partial(fp8, strategy="channel"),
        "fp8-block": partial(fp8, **block),
        "mxfp8": partial(fp8, layout="mxfp8-quantized", **mx),
        "mxfp4": partial(fp8, layout="mxfp4-pack-quantized", num_bits=4, **mx),
        "nvfp4": partial(fp8, layout="nvfp4-pack-quantized", num_bits=4, **nv),
    }


CASES = {
    "autoawq": lambda: {
        "gemm": partial(autoawq, version="gemm", group=128),
        "gemv": partial(autoawq, version="gemv", group=64),
    },
    "auto-gptq": lambda: {
        "2-bit": partial(auto_gptq, bits=2, group=32, sym=True),
        "3-bit": partial(auto_gptq, bits=3, group=64, sym=False),
        "4-bit-desc-act": partial(auto_gptq, bits=4, group=64, sym=False, reordered=True),
        "8-bit-whole-rows": partial(auto_gptq, bits=8, group=-1, sym=True),
    },
    "gptqmodel": lambda: {
        **{f"{n}-bit": partial(gptqmodel, bits=n, group=64, layout="gptq") for n in (2, 3, 4, 8)},
        "v2": partial(gptqmodel, bits=4, group=32, layout="gptq_v2", reordered=True),
    },
    "compressed-tensors": compressed_tensors_cases,
    "transformers": lambda: {
        "block": partial(transformers_fp8, weight_block_size=(16, 128)),
        "tensor": partial(transformers_fp8, weight_block_size=None),
        "ue8m0": partial(transformers_fp8, weight_block_size=(16, 128), scale_fmt="ue8m0"),
    },
}


def main(library):
    tensors, cases = {}, {}
    for case, quantise in CASES[library]().items():
        torch.manual_seed(0)
        linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
        linear.weight.normal_().mul_(torch.rand(OUTPUTS, 1) + 0.1)
        stored, options, expected = quantise(linear)
        tensors |= {f"{case}/{part}": tensor.contiguous() for part, tensor in stored.items()}
        data = (expected + 0.0).contiguous().numpy()  # The sum makes -0 into 0.
        cases[case] = {"options": options, "sha256": hashlib.sha256(data).hexdigest()}
    path = FOLDER / f"{library}-{importlib.metadata.version(library)}.safetensors"
    save_file(tensors, path, {"cases": json.dumps(cases)})


if __name__ == "__main__":
    main(sys.argv[1])
