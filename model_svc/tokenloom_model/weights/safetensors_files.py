"""Finds the tensors in a checkpoint's safetensors files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.model_files import WEIGHTS, WEIGHTS_INDEX, shard_names
from tokenloom_model.weights.mapping import MappedFile

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
}


class StoredTensor(NamedTuple):
    file: MappedFile
    key: str
    dtype: str  # As safetensors names it.
    shape: tuple[int, ...]
    start: int  # In the file.
    strides: tuple[int, ...] = ()  # Empty: its values lie end to end.
    whole: str = ""  # The key in the file, if it is only a part of that tensor.

    @property
    def label(self) -> str:
        return f"{self.key} (a part of {self.whole})" if self.whole else self.key

    @property
    def itemsize(self) -> int:
        if self.dtype not in _DTYPES:
            raise FatalError(f"tensor {self.label} is {self.dtype}, which is not implemented")
        return _DTYPES[self.dtype].itemsize

    def load(self, *shapes: tuple[int, ...]) -> Tensor:
        """It must have one of `shapes`. It may be a view of the file."""
        if self.shape not in shapes:
            raise FatalError(
                f"tensor {self.label} has shape {list(self.shape)}; "
                f"config.json implies {list(shapes[0])}"
            )
        reach = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=False))
        data = self.file.view(
            self.start, self.itemsize * (reach if self.strides else math.prod(self.shape))
        )
        values = (data.clone() if self.start % self.itemsize else data).view(_DTYPES[self.dtype])
        if self.strides:
            return values.as_strided(self.shape, self.strides).contiguous()
        return values.view(self.shape)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in shard_names(folder / WEIGHTS_INDEX)]
    raise FatalError(
        f"{folder} has no {WEIGHTS}; pickled weights such as pytorch_model.bin are never loaded, "
        "so save the model again with transformers' save_pretrained"
    )


def stored_tensors(path: Path) -> Iterator[StoredTensor]:
    """The library checks the header, but does not tell where a tensor lies."""
    try:
        with safe_open(path, framework="pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, mapped = file.tell(), MappedFile(file)
    except (OSError, SafetensorError) as error:
        raise FatalError(f"cannot read {path}: {first_line(error)}") from error
    header.pop("__metadata__", None)
    for key, entry in sorted(header.items()):
        place = start + entry["data_offsets"][0]
        yield StoredTensor(mapped, key, entry["dtype"], tuple(entry["shape"]), place)
