"""Random matrices in each quantised format."""

import torch

from tokenloom_model.backends.quantised import BLOCK_TYPES, Blocks, Float8, Groups

# Where a block has its 16-bit floats.
HALVES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "MXFP4": (),
}
GROUPS = {
    "4 bits by 32": {"bits": 4, "size": 32},
    "4 bits by 64, zeros": {"bits": 4, "size": 64, "zeros": True},
    "4 bits by 96, zeros": {"bits": 4, "size": 96, "zeros": True},
    "4 bits by 128, zeros, reordered": {"bits": 4, "size": 128, "zeros": True, "order": True},
    "8 bits by 512, zeros": {"bits": 8, "size": 512, "zeros": True},
    "8 bits by row": {"bits": 8, "size": 608},
}
KINDS = [*BLOCK_TYPES, *GROUPS, "float8"]


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def random_blocks(kind, outputs, inputs, fill=None):
    import gguf  # A GPU's host may lack it.

    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = random_bytes(outputs, inputs // size, length)
    if fill is not None:
        data[:] = fill
    for at in HALVES.get(kind, (0,)):  # Some are subnormal.
        scales = torch.randn(*data.shape[:2], 1) / 2000
        data[..., at : at + 2] = scales.half().view(torch.uint8)
    if kind == "MXFP4":
        data[..., 0] = 118 + random_bytes(*data.shape[:2], below=4)
    return Blocks(kind, data.flatten(1), inputs // size * size)


def random_groups(outputs, inputs, bits, size, zeros=False, order=False):
    shape = outputs, -(-inputs // size)
    return Groups(
        *(bits, size, random_bytes(outputs, inputs, below=2**bits), torch.randn(shape) / 100),
        random_bytes(*shape, below=2**bits) if zeros else None,
        torch.randperm(inputs, dtype=torch.int32) if order else None,
    )


def random_matrix(kind, outputs, inputs=589):
    if kind in BLOCK_TYPES:
        return random_blocks(kind, outputs, inputs)
    if kind in GROUPS:
        return random_groups(outputs, inputs, **GROUPS[kind])
    if kind == "floats":
        return torch.randn(outputs, inputs) / 30
    values = random_bytes(outputs, inputs)
    values[values % 128 == 127] = 0  # NaN
    return Float8(values.view(torch.float8_e4m3fn), torch.randn(outputs, -(-inputs // 128)) / 900)
