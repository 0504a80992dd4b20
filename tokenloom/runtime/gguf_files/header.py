"""One GGUF file's header, read by the `gguf` package with every count and length checked."""

import math
import os
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from tokenloom.runtime.errors import FatalError, fatal_os_errors, first_line

T = TypeVar("T")

# Each is many times what any model needs. In a large file, its size alone is too loose a bound.
MOST_HEADER_BYTES = 128 << 20
_MOST_ENTRIES = 1 << 16
_MOST_ITEMS = 1 << 22
_MOST_DIMENSIONS = 4
_LENGTH = struct.Struct("<Q")
_ARRAY = struct.Struct("<IQ")  # The type of its items, and their count.
_AGAIN = "download or copy it again"


class CutError(FatalError):
    """The file ends before something that its header tells of."""


def damaged(path: Path, how: str) -> FatalError:
    return FatalError(f"{path} is damaged: {how}; {_AGAIN}")


def cut(path: Path, size: int, how: str) -> CutError:
    return CutError(f"{path} is cut short or damaged: it has {size} bytes, and {how}; {_AGAIN}")


class TensorInfo(NamedTuple):
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    start: int
    bytes: int


@dataclass(frozen=True)
class Array:
    """Its items stay in the file until they are asked for."""

    type: GGUFValueType
    count: int
    start: int
    bytes: int

    def __repr__(self) -> str:
        return f"an array of {self.count} of {self.type.name}"


class _Stamp(NamedTuple):
    """Differs once a file has been written to or replaced."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Stamp":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(frozen=True, eq=False)
class Header:
    path: Path
    stamp: _Stamp
    values: dict[str, Any]
    tensors: list[TensorInfo]

    def refusal(self, key: str, why: str) -> FatalError:
        value = f"{self.values[key]!r:.80}" if key in self.values else "missing"
        return FatalError(f"{self.path}: {key:.100} is {value}, {why}")

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise self.refusal(key, f"but must be of type {kind.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise self.refusal(key, "but must be finite")
        return value

    def get(self, key: str, default: T) -> T:
        value = self.optional(key, type(default))
        return default if value is None else value

    def strings(self, key: str) -> list[str]:
        array = self.optional(key, Array)
        if array is None or array.type != GGUFValueType.STRING:
            raise self.refusal(key, "but must be an array of strings")
        data, items, end = self._bytes_of(array), [], 0
        try:
            for _ in range(array.count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(data, end)[0]
                items.append(data[start:end].decode())
        except UnicodeDecodeError as error:
            raise damaged(self.path, f"item {len(items)} of {key} is not UTF-8") from error
        return items

    def numbers(self, key: str, count: int | None = None) -> list[Any]:
        array = self.optional(key, Array)
        if array is None or array.type == GGUFValueType.STRING or count not in (None, array.count):
            raise self.refusal(key, f"but must be an array of {count or 'some'} numbers")
        dtype = GGUFReader.gguf_scalar_to_np[array.type]
        return list(np.frombuffer(self._bytes_of(array), dtype).tolist())

    def open(self) -> BinaryIO:
        with fatal_os_errors(f"read {self.path}"):
            file = self.path.open("rb")
        if _Stamp.of(os.fstat(file.fileno())) != self.stamp:
            file.close()
            raise FatalError(f"{self.path} changed while it was being read")
        return file

    def _bytes_of(self, array: Array) -> bytes:
        with self.open() as file:
            file.seek(array.start)
            return file.read(array.bytes)


def read_header(path: Path) -> Header:
    """The file need hold nothing after it."""
    with fatal_os_errors(f"read {path}"):
        return _parse(path, _Stamp.of(path.stat()))


@lru_cache(16)
def _parse(path: Path, stamp: _Stamp) -> Header:
    _check_opening(path)
    try:
        reader = _Reader(path)
        values = {key: reader.value_of(field) for key, field in reader.fields.items()}
    except (KeyError, ValueError) as error:
        raise damaged(path, f"in its header, {first_line(error):.200}") from error
    return Header(path, stamp, values, reader.infos)


def _check_opening(path: Path) -> None:
    with path.open("rb") as file:
        opening = file.read(64)
    if opening.startswith(b"version https://git-lfs"):
        raise FatalError(f"{path} is a Git LFS pointer, not the model; fetch it with git lfs pull")
    if opening.lstrip().startswith(b"<"):
        raise FatalError(
            f"{path} is a web page, not a GGUF file; on the Hugging Face hub, a file's own "
            "address has /resolve/ where that of its page has /blob/"
        )
    if not b"GGUF".startswith(opening[:4]):
        raise FatalError(f"{path} is not a GGUF file: it starts with {opening[:4]!r}")
    if len(opening) < 8:
        raise cut(path, len(opening), "no header")
    if int.from_bytes(opening[4:8], "big") in (1, 2, 3):
        raise FatalError(f"{path} is big-endian; convert it with gguf-convert-endian")
    if (version := int.from_bytes(opening[4:8], "little")) not in (2, 3):
        raise FatalError(f"{path} is in version {version} of GGUF, and only 2 and 3 are read")


class _Reader(GGUFReader):
    """Its base makes two NumPy arrays of each string in an array, and believes any length."""

    def __init__(self, path: Path):
        self._path = path
        self.infos: list[TensorInfo] = []
        super().__init__(path)

    def _need(self, end: int) -> None:
        if end > len(self.data):
            raise cut(self._path, len(self.data), f"its header needs at least {end}")
        if end > MOST_HEADER_BYTES:
            raise ValueError(f"a length reaches byte {end}")

    def _count(self, count: int, what: str, most: int) -> int:
        if count > most:
            raise ValueError(f"the count of {what} is {count}")
        return int(count)

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None
    ) -> NDArray[Any]:
        self._need(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, self._count(count, "keys", _MOST_ENTRIES))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, self._count(count, "tensors", _MOST_ENTRIES))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """An array is only measured. Its one part holds its count, start and size."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        self._need(start := orig_offs + _ARRAY.size)
        raw_type, count = _ARRAY.unpack_from(self.data.data, orig_offs)
        kind, count = GGUFValueType(raw_type), self._count(count, "an array's items", _MOST_ITEMS)
        if kind == GGUFValueType.ARRAY:
            raise ValueError("an array holds arrays")
        if kind == GGUFValueType.STRING:
            end = self._after_strings(start, count)
        else:
            end = start + count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        self._need(end)
        extent = np.array([count, start, end - start])
        return end - orig_offs, [extent], [0], [GGUFValueType.ARRAY, kind]

    def _after_strings(self, end: int, count: int) -> int:
        data, length = self.data.data, _LENGTH.unpack_from
        last = min(len(data), MOST_HEADER_BYTES) - _LENGTH.size
        for _ in range(count):
            if end > last:
                self._need(end + _LENGTH.size)
            end += _LENGTH.size + length(data, end)[0]
        return end

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            *_, sizes, (raw_type,), (offset,) = field.parts
            name = field.name[:100]
            if not 0 < len(sizes) <= _MOST_DIMENSIONS or not sizes.all():
                raise ValueError(f"tensor {name} has no valid shape")
            if int(raw_type) not in GGML_QUANT_SIZES:
                raise FatalError(f"{self._path}: tensor {name} has the unknown type {raw_type}")
            kind, shape = GGMLQuantizationType(raw_type), tuple(sizes[::-1].tolist())
            block, block_bytes = GGML_QUANT_SIZES[kind]
            if shape[-1] % block:
                raise ValueError(f"the rows of tensor {name} are not whole blocks of {kind.name}")
            if (start := int(start_offs) + int(offset)) % max(int(self.alignment), 4):
                raise ValueError(f"tensor {name} is not aligned")
            size = math.prod(shape) // block * block_bytes
            self.infos.append(TensorInfo(name, kind, shape, start, size))

    @staticmethod
    def value_of(field: ReaderField) -> Any:
        if field.types[0] == GGUFValueType.ARRAY:
            return Array(field.types[1], *field.parts[-1].tolist())
        if field.types[0] == GGUFValueType.FLOAT32:
            return float(str(field.parts[-1][0]))  # 1e-05 as it was written, not 9.9999997e-06.
        return field.contents()
