"""Gives every checkpoint's experts one form: a gate, an up and a down projection for each."""

import math
import re
from collections.abc import Iterator

from tokenloom.runtime.errors import FatalError
from tokenloom_model.weights.safetensors_files import StoredTensor

_MIXTRAL = {".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
_MIXTRAL[".w2."] = ".down_proj."
# How the name of a tensor of all experts may end, and what its parts are to their projections.
_PARTS = {"": "weight", ".weight": "weight", "_bias": "bias", "_scale_inv": "weight_scale_inv"}
_PARTS |= {"_blocks": "weight_packed", "_scales": "weight_scale"}
_STACKED = re.compile(rf"(.*\.experts)\.(gate_up|down)_proj({'|'.join(map(re.escape, _PARTS))})")


def usual_name(name: str) -> str:
    for own, usual in _MIXTRAL.items() if ".block_sparse_moe." in name else ():
        name = name.replace(own, usual)
    return name


def unstacked(tensor: StoredTensor, gpt_oss: bool) -> Iterator[StoredTensor]:
    """The tensor itself, unless it holds all experts.

    gpt-oss has each gate's row followed by its value's, and its float matrices transposed.
    """
    if not (match := _STACKED.fullmatch(tensor.key)):
        yield tensor
        return
    prefix, kind, part = match[1], match[2], _PARTS[match[3]]
    if len(tensor.shape) != {"bias": 2, "weight_packed": 4}.get(part, 3):
        raise FatalError(
            f"tensor {tensor.key} has shape {list(tensor.shape)}, which is not experts'"
        )
    count, rows, *rest = tensor.shape
    columns = [math.prod(rest)] if rest else []
    strides = [*columns, 1]
    if gpt_oss and part == "weight":
        rows, columns, strides = columns[0], [rows], strides[::-1]
    halves = [("down", 0)]
    if kind == "gate_up":
        if rows % 2:
            raise FatalError(f"tensor {tensor.key} has {rows} rows, which are not two halves")
        rows //= 2
        halves = [("gate", 0), ("up", strides[0] * (1 if gpt_oss else rows))]
        strides[0] *= 2 if gpt_oss else 1
    for expert in range(count):
        for name, offset in halves:
            yield tensor._replace(
                key=f"{prefix}.{expert}.{name}_proj.{part}",
                shape=(rows, *columns),
                start=tensor.start
                + (expert * math.prod(tensor.shape[1:]) + offset) * tensor.itemsize,
                strides=tuple(strides),
                whole=tensor.key,
            )
