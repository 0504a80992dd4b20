"""A safetensors file whose arrays are used where they lie in a read-only mapping."""

import contextlib
import json
import mmap
import struct
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

ALIGNMENT = 64
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_PADDING = "padding."  # safetensors allows no gap between arrays, so a gap is an array too.
_PIECE = 16 << 20
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I8": torch.int8}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def encode(arrays: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[memoryview]:
    """The file's bytes in pieces, which are views of the arrays."""
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    pieces: list[memoryview] = []
    end = 0

    def add(name: str, dtype: str, shape: list[int], data: memoryview) -> None:
        nonlocal end
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        pieces.extend(data[at : at + _PIECE] for at in range(0, len(data), _PIECE))
        end += len(data)

    for name, array in arrays.items():
        data = array.contiguous().view(-1).view(torch.uint8).numpy().data
        add(name, _DTYPE_NAMES[array.dtype], list(array.shape), data)
        if gap := -end % ALIGNMENT:
            add(f"{_PADDING}{name}", "U8", [gap], memoryview(bytes(gap)))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % ALIGNMENT)
    return [memoryview(_LENGTH.pack(len(text)) + text), *pieces]


class ArrayFile:
    """The mapping lasts as long as any of its arrays."""

    def __init__(self, path: Path):
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._data_start = _LENGTH.size + int.from_bytes(self._mapping[: _LENGTH.size], "little")

    def checksum(self) -> str:
        """Also brings every page in, so that no request waits for the disk."""
        return xxhash.xxh3_128_hexdigest(self._mapping)

    def read(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Returns the arrays and the metadata. Raises ValueError for a header that is wrong."""
        with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors.
            data = torch.frombuffer(self._mapping, dtype=torch.uint8)[self._data_start :]
        arrays = {}
        name = "the header"
        try:
            header = json.loads(self._mapping[_LENGTH.size : self._data_start])
            metadata = dict(header.pop(_METADATA))
            for name, entry in header.items():
                if not name.startswith(_PADDING):
                    arrays[name] = self._array(data, **entry)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{name} is not valid: {error}") from error
        return arrays, metadata

    def _array(self, data: Tensor, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
        start, end = data_offsets
        if not 0 <= start < end <= len(data) or (self._data_start + start) % ALIGNMENT:
            raise ValueError(f"it lies outside the file, or off a {ALIGNMENT}-byte boundary")
        return data[start:end].view(_DTYPES[dtype]).view(shape)
