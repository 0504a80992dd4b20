"""Quantised matrices as the kernels read them, in hardly more bits than their files have.

A row is a few *planes* end to end: the codes' low bits, any high bits, and scales. A weight is

    (step * substep) * (value of the code - zero) + floor * subfloor

in float32, where a format leaves out the factors that it lacks. That is just what `dense` gives.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.cuda.launch import tiles
from tokenloom_model.backends.quantised import FLOAT8_GROUP, Blocks, Groups, Quantised

DEPTH = 128  # Rows are padded to a multiple of so many inputs, and a tile takes at most so many.
_WHOLE, _NONLINEAR, _FLOAT4, _FLOAT8 = map(tl.constexpr, range(4))  # What a code stands for.
_POWER, _HALF, _FLOAT = map(tl.constexpr, (1, 2, 4))  # A step's type, by its bytes.
_PLANES = "high", "steps", "floors", "substeps", "subfloors", "zeros"


class Coding(NamedTuple):
    """A constant of the kernels. A plane's field is where it begins, or 0 if there is none."""

    bits: int
    values: int
    centre: int  # The zero, if there is no plane of them.
    step_bytes: int
    group: int  # Inputs for each step, floor and zero.
    subgroup: int
    row_bytes: int = 0
    high: int = 0
    steps: int = 0
    floors: int = 0
    substeps: int = 0
    subfloors: int = 0
    zeros: int = 0


def pack(matrix: Quantised, device: torch.device) -> tuple[Tensor, Coding]:
    """Returns uint8 [outputs, row_bytes]."""
    if isinstance(matrix, Blocks):
        coding, codes, planes = _read_blocks(matrix.type, matrix.data.to(device), matrix.inputs)
    elif isinstance(matrix, Groups):
        centre = 2 ** (matrix.bits - 1) if matrix.zeros is None else 0
        coding = Coding(matrix.bits, _WHOLE.value, centre, matrix.scales.itemsize, matrix.size, 0)
        codes, planes = matrix.codes, {"steps": matrix.scales}
        planes |= {} if matrix.zeros is None else {"zeros": matrix.zeros}
    else:
        coding = Coding(8, _FLOAT8.value, 0, _FLOAT.value, FLOAT8_GROUP, 0)
        codes, planes = matrix.values.view(torch.uint8), {"steps": matrix.scales}

    codes = functional.pad(codes.to(device), (0, -codes.shape[1] % DEPTH))
    parts = [codes if coding.bits == 8 else _joined(codes & 15, 4)]
    if coding.bits in (5, 6):
        planes["high"] = _joined(codes >> 4, coding.bits - 4)
    places = {}
    for name in filter(planes.__contains__, _PLANES):
        plane, places[name] = planes[name].to(device), sum(part.shape[1] for part in parts)
        if name != "high":
            group = coding.subgroup if name.startswith("sub") else coding.group
            plane = functional.pad(plane, (0, tiles(codes.shape[1], group) - plane.shape[1]))
        plane = plane.reshape(-1).view(torch.uint8).view(len(codes), -1)
        parts.append(functional.pad(plane, (0, -plane.shape[1] % 4)))
    rows = torch.cat(parts, 1)
    rows = functional.pad(rows, (0, -rows.shape[1] % 16))
    return rows, coding._replace(row_bytes=rows.shape[1], **places)


def _shifts(bits: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=like.device)


def _joined(codes: Tensor, bits: int) -> Tensor:
    """Neighbours share a byte, the first in its lowest bits."""
    fields = codes.reshape(len(codes), -1, 8 // bits) << _shifts(bits, codes)
    return fields.sum(2, dtype=torch.uint8)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """As GGUF packs them: each `run` bytes hold that many numbers in their lowest bits, then the
    next so many, and so on.
    """
    runs = data.reshape(len(data), -1, 1, run) >> _shifts(bits, data)[:, None]
    return (runs & (1 << bits) - 1).flatten(1)


def _read_blocks(kind: str, data: Tensor, inputs: int) -> tuple[Coding, Tensor, dict[str, Tensor]]:
    size = 256 if kind in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS") else 32
    blocks = data.reshape(len(data) * inputs // size, -1)

    def half(at: int) -> Tensor:
        return blocks[:, at : at + 2].reshape(-1).view(torch.float16)

    coding = Coding(4, _WHOLE.value, 0, _HALF.value, size, 32)
    if kind == "Q8_0":
        coding, codes = coding._replace(bits=8, centre=128), blocks[:, 2:] ^ 128
        planes = {"steps": half(0)}
    elif kind == "MXFP4":
        coding = coding._replace(values=_FLOAT4.value, step_bytes=_POWER.value)
        codes, planes = _fields(blocks[:, 1:], 4, 16), {"steps": blocks[:, :1]}
    elif kind == "Q6_K":
        coding = coding._replace(bits=6, centre=32, subgroup=16)
        codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
        planes = {"steps": half(208), "substeps": blocks[:, 192:208]}
    elif kind == "IQ4_XS":
        coding, codes = coding._replace(values=_NONLINEAR.value), _fields(blocks[:, 8:], 4, 16)
        substeps = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
        planes = {"steps": half(0), "substeps": substeps - 32}
    elif kind in ("Q4_K", "Q5_K"):
        codes, late = _fields(blocks[:, -128:], 4, 32), blocks[:, 12:16]
        if kind == "Q5_K":
            coding, codes = coding._replace(bits=5), codes | _fields(blocks[:, 16:48], 1, 32) << 4
        planes = {"steps": half(0), "floors": -half(2)}
        for name, at, low in (("substeps", 4, late & 15), ("subfloors", 8, late >> 4)):
            early = blocks[:, at : at + 4]
            planes[name] = torch.cat([early & 63, low | early >> 6 << 4], 1)
    else:  # Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL
        codes, planes = _fields(blocks[:, -16:], 4, 16), {"steps": half(0)}
        if kind.startswith("Q5"):
            coding, codes = coding._replace(bits=5), codes | _fields(blocks[:, -20:-16], 1, 1) << 4
        if kind.endswith("_1"):
            planes["floors"] = half(2)
        elif kind.endswith("_0"):
            coding = coding._replace(centre=2 ** (coding.bits - 1))
        else:
            coding = coding._replace(values=_NONLINEAR.value)
    by_row = {name: plane.reshape(len(data), -1) for name, plane in planes.items()}
    return coding, codes.reshape(len(data), inputs), by_row


@triton.jit
def _load_fields(
    at: tl.tensor, done: tl.tensor, bits: tl.constexpr, depth: tl.constexpr
) -> tl.tensor:
    first = tl.multiple_of(done // (8 // bits), depth * bits // 8)
    data = tl.load(at + first + tl.arange(0, depth * bits // 8)[None, :]).to(tl.int32)
    for halving in tl.static_range(3):  # This way a byte's fields stay in the thread that read it.
        if 4 >> halving >= bits:
            data = tl.interleave(data & ((1 << (4 >> halving)) - 1), data >> (4 >> halving))
    return data


@triton.jit
def _scales(at: tl.tensor, index: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(dtype)) + index).to(tl.float32)


@triton.jit
def _spread(scales: tl.tensor, size: tl.constexpr, depth: tl.constexpr) -> tl.tensor:
    """From one for each run of inputs to one for each input."""
    runs: tl.constexpr = scales.shape[1]
    each = tl.broadcast_to(scales[:, :, None], (size, runs, depth // runs))
    return tl.reshape(each, (size, depth))


@triton.jit
def _small_float(codes: tl.tensor, bits: tl.constexpr, shift: tl.constexpr) -> tl.tensor:
    """Takes the bits as the top of a float16's, which keeps the subnormal ones right."""
    word = (codes >> (bits - 1) << 15) | ((codes & ((1 << (bits - 1)) - 1)) << shift)
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_weights(
    rows: tl.tensor,  # [size, 1]: where each begins.
    done: tl.tensor,  # The first input, a multiple of `depth`.
    coding: tl.constexpr,
    size: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """float32 [size, depth]"""
    codes = _load_fields(rows, done, 8 if coding.bits == 8 else 4, depth)
    if coding.high:
        codes |= _load_fields(rows + coding.high, done, coding.bits - 4, depth) << 4
    if coding.values == _FLOAT8:
        values = _small_float(codes, 8, 7) * 256.0
    elif coding.values == _FLOAT4:
        values = _small_float(codes, 4, 9) * 16384.0
    elif coding.values == _NONLINEAR:  # IQ4's sixteen values, a signed byte each.
        low = tl.where(codes < 4, -0x4052677F, -0x09152231)
        word = tl.where(codes < 8, low, tl.where(codes < 12, 0x26190D01, 0x71594535))
        values = (word << (24 - codes % 4 * 8) >> 24).to(tl.float32)
    else:
        values = (codes - coding.centre).to(tl.float32)

    least: tl.constexpr = coding.subgroup if coding.substeps else coding.group
    run: tl.constexpr = depth if least % depth == 0 else least & -least  # Inputs that share scales.
    firsts = done + tl.arange(0, depth // run)[None, :] * run
    group, subgroup = firsts // coding.group, firsts // least
    if coding.zeros:
        values -= _spread(_scales(rows + coding.zeros, group, tl.uint8), size, depth)
    if coding.step_bytes == _POWER:
        power = tl.load(rows + coding.steps + group).to(tl.int32)
        steps = tl.maximum(power << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif coding.step_bytes == _HALF:
        steps = _scales(rows + coding.steps, group, tl.float16)
    else:
        steps = _scales(rows + coding.steps, group, tl.float32)
    if coding.substeps:
        steps *= _scales(rows + coding.substeps, subgroup, tl.int8)
    values *= _spread(steps, size, depth)
    if coding.floors:
        floors = _scales(rows + coding.floors, group, tl.float16)
        if coding.subfloors:
            floors *= _scales(rows + coding.subfloors, subgroup, tl.int8)
        values += _spread(floors, size, depth)
    return values
