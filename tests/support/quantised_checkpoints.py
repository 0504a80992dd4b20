"""Tiny checkpoints in each quantised safetensors format, packed with none of the loader's code.

A packer takes a matrix of [outputs, inputs], and returns the tensors that store it and the float32
weights that they stand for.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support import tiny

# The MLP's width leaves a short last group of 64 or 128.
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 160}
WEIGHTS = "model.safetensors"


def pack(codes, bits):
    """Each row of codes as one stream of bits, the lowest first, in 32-bit words."""
    stream = np.unpackbits(codes.byte().numpy()[..., None], -1, bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.packbits(stream, 1, bitorder="little").copy().view("<i4"))


class Rounded:
    """To the nearest unsigned code. `scales` and `zeros` are [outputs, groups]."""

    def __init__(self, weight, bits, group, symmetric=False, reordered=False):
        inputs, top = weight.shape[1], 2**bits - 1
        places = (torch.randperm if reordered else torch.arange)(inputs)
        self.g_idx = at = (places // (inputs if group == -1 else group)).int()
        groups = [weight[:, at == each] for each in at.unique()]
        low = torch.stack([each.amin(1) for each in groups], 1).clamp(max=0)
        high = torch.stack([each.amax(1) for each in groups], 1).clamp(min=0)
        self.scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half()
        scales = self.scales.float()
        middle = torch.full_like(scales, 2 ** (bits - 1))
        self.zeros = middle if symmetric else (-low / scales).round().clamp(1, top)
        self.codes = (weight / scales[:, at] + self.zeros[:, at]).round().clamp(0, top)
        self.weight = scales[:, at] * (self.codes - self.zeros[:, at])


def pack_awq(weight, group):
    def words(codes):
        return pack(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    it = Rounded(weight, 4, group)
    return {"qweight": words(it.codes), "qzeros": words(it.zeros), "scales": it.scales.T}, it.weight


def pack_gptq(weight, bits, group, symmetric=True, reordered=False, less=1):
    it = Rounded(weight, bits, group, symmetric, reordered)
    tensors = {"qweight": pack(it.codes, bits).T, "qzeros": pack(it.zeros.T - less, bits)}
    return tensors | {"scales": it.scales.T, "g_idx": it.g_idx}, it.weight


def pack_integers(weight, bits, group, symmetric=True, reordered=False, packed=True):
    """As compressed-tensors does."""
    it = Rounded(weight, bits, group, symmetric, reordered)
    tensors = {"weight_scale": it.scales}
    if packed:
        tensors["weight_packed"] = pack(it.codes, bits)
        tensors["weight_shape"] = torch.tensor(weight.shape)
    else:
        tensors["weight"] = (it.codes - 2 ** (bits - 1)).char()
    if not symmetric:
        signed = (it.zeros - 2 ** (bits - 1)).char()
        tensors["weight_zero_point"] = pack(it.zeros.T, bits).T if packed else signed
    if reordered:
        tensors["weight_g_idx"] = it.g_idx
    return tensors, it.weight


def pack_fp8(weight, height=None, width=None, name="weight_scale"):
    """`height` outputs and `width` inputs share a scale. None: all of them."""
    block = height or len(weight), width or weight.shape[1]
    scales = torch.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = scales.kron(torch.ones(block))[: len(weight), : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": values, name: scales if height else scales[0, 0]}, spread * values.float()


def pack_fp4(weight, group):
    """MXFP4 has groups of 32, and NVFP4 of 16."""
    scales = weight.unflatten(1, (-1, group)).abs().amax(2) / 6
    if group == 32:
        exponents = scales.log2().ceil()
        tensors, scales = {"weight_scale": (exponents + 127).byte()}, exponents.exp2()
    else:
        divisor = 448 / scales.max()
        stored = (scales * divisor).to(torch.float8_e4m3fn)
        tensors = {"weight_scale": stored, "weight_global_scale": divisor[None]}
        scales = stored.float() / divisor
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, scales = torch.cat([levels, -levels]), scales.repeat_interleave(group, 1)
    codes = ((weight / scales)[..., None] - levels).abs().argmin(2)
    return tensors | {"weight_packed": pack(codes, 4).view(torch.uint8)}, scales * levels[codes]


class Format(NamedTuple):
    options: dict  # `quantization_config`
    pack: Callable


def awq(group):
    options = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return Format(options, partial(pack_awq, group=group))


def gptq(bits, group, symmetric=True, reordered=False, layout="gptq"):
    options = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    options |= {"desc_act": reordered, "checkpoint_format": layout}
    less = 1 if layout == "gptq" else 0
    return Format(options, lambda w: pack_gptq(w, bits, group, symmetric, reordered, less))


def compressed(layout, pack, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    options = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Format(options, pack)


def integers(bits, group, symmetric=True, reordered=False, packed=True):
    return compressed(
        "pack-quantized" if packed else "int-quantized",
        lambda weight: pack_integers(weight, bits, group, symmetric, reordered, packed),
        num_bits=bits,
        group_size=group,
        symmetric=symmetric,
        actorder="group" if reordered else None,
    )


def fp4(name, group):
    packer = partial(pack_fp4, group=group)
    return compressed(f"{name}-pack-quantized", packer, type="float", num_bits=4, group_size=group)


FORMATS = {
    "awq": awq(64),
    "gptq": gptq(4, 128),
    "gptq-act-order": gptq(4, 64, symmetric=False, reordered=True),
    "gptq-3-bit": gptq(3, 32),
    "gptq-8-bit-channel": gptq(8, -1),
    "gptq-v2": gptq(4, 32, symmetric=False, layout="gptq_v2"),
    "gptq-groups-of-16": gptq(4, 16, symmetric=False, reordered=True),
    "w4": integers(4, 32),
    "w4-channel": integers(4, -1),
    "w4-act-order": integers(4, 32, symmetric=False, reordered=True),
    "w8": integers(8, 64, symmetric=False),
    "int8-channel": integers(8, -1, packed=False),
    "fp8-tensor": Format({"quant_method": "fp8", "activation_scheme": "static"}, pack_fp8),
    "fp8-channel": Format({"quant_method": "fbgemm_fp8"}, partial(pack_fp8, height=1)),
    "fp8-block": Format(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        partial(pack_fp8, height=128, width=128, name="weight_scale_inv"),
    ),
    "mxfp4": fp4("mxfp4", 32),
    "nvfp4": fp4("nvfp4", 16),
}


def save_quantised(folder, kind, model_type="llama", packers=None, **options):
    """Returns the transformers model with the widened weights, which is the specification.

    `kind` is a `Format` or a key of `FORMATS`. It packs every projection but the head. `packers`
    maps the end of a module's name to another packer, or to None for floats.
    """
    kind = FORMATS[kind] if isinstance(kind, str) else kind
    sizes = SIZES | ({"intermediate_size": tiny.ABSENT} if model_type == "gpt2" else {})
    model = tiny.save_model(folder, model_type, **{"noise": 0.05} | sizes | options)
    tensors = load_file(folder / WEIGHTS)
    for name, module in model.named_modules():
        usual = isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head"
        own = (packer for end, packer in (packers or {}).items() if name.endswith(end))
        if packer := next(own, kind.pack if usual else None):
            weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            stored, widened = packer(weight)
            weight.copy_(widened)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{part}": tensor for part, tensor in stored.items()}
    write_tensors(folder, tensors)
    tiny.edit_json(folder / "config.json", quantization_config=kind.options)
    return model


def write_tensors(folder, tensors, name=WEIGHTS):
    """They may be views of the file that is replaced."""
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    save_file(copies, folder / name)


def edit_tensors(folder, changes):
    """Each change is a tensor, a function of the stored one, or None to leave it out."""
    tensors = load_file(folder / WEIGHTS)
    for key, change in changes.items():
        tensors[key] = change(tensors[key].clone()) if callable(change) else change
    write_tensors(folder, {key: tensor for key, tensor in tensors.items() if tensor is not None})
