"""Reads a GGUF model's tensors, one at a time. Those with kernels keep the file's bytes."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import xxhash
from torch import Tensor

from tokenloom.runtime.errors import FatalError, fatal_os_errors
from tokenloom.runtime.gguf_files.header import Header
from tokenloom.runtime.gguf_files.tensor_names import ROPE_FACTORS
from tokenloom.runtime.gguf_files.tensors import StoredTensor, read_tensors
from tokenloom_model.backends.ops import Ops
from tokenloom_model.backends.quantised import BLOCK_TYPES, Blocks, Matrix, dense
from tokenloom_model.weights.base import LinearSpec, OnRead, Projection
from tokenloom_model.weights.mapping import MappedFile
from tokenloom_model.weights.named import NamedWeights

_log = logging.getLogger(__name__)
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_KEPT = (*_FLOATS, *BLOCK_TYPES)


def has_blocks(path: Path) -> bool:
    return _any_blocks(read_tensors(path))


def _any_blocks(tensors: dict[str, StoredTensor]) -> bool:
    return any(each.info.type.name in BLOCK_TYPES for each in tensors.values())


def _mapped(header: Header) -> MappedFile:
    with header.open() as file, fatal_os_errors(f"read {header.path}"):
        return MappedFile(file)


class GgufWeights(NamedWeights[StoredTensor]):
    """`read_tensors` has checked that the tensors are those that the model will ask for."""

    tiles_value_heads = True

    def __init__(self, path: Path, ops: Ops[Any, Any], on_read: OnRead):
        super().__init__(ops, on_read)
        self._unread = read_tensors(path)
        headers = {each.header.path: each.header for each in self._unread.values()}
        self._files = {path: _mapped(header) for path, header in headers.items()}
        self.values = self.stored_bytes = 0
        widened: dict[str, StoredTensor] = {}
        for tensor in self._unread.values():
            self.values += (count := math.prod(tensor.info.shape))
            if tensor.info.type.name in _KEPT:
                self.stored_bytes += tensor.info.bytes
            else:
                widened[tensor.info.type.name] = tensor
                self.unpacked_bytes += 4 * count
        self.stored_bytes += self.unpacked_bytes
        self.quantised = _any_blocks(self._unread)
        for tensor in widened.values():
            _check_readable(tensor)
        if widened:
            _log.warning(
                "%s: tensors of %s have no kernels, and are widened to %d MiB of float32",
                *(path, ", ".join(sorted(widened)), self.unpacked_bytes >> 20),
            )

    def _read(self, name: str) -> Matrix:
        stored = self._unread.pop(name)
        kind, shape = stored.info.type, stored.info.shape
        digest = xxhash.xxh3_128(kind.name.encode())
        data = self._files[stored.header.path].view(stored.info.start, stored.info.bytes)
        digest.update(data.numpy().data)
        self._note_read(name, digest.hexdigest(), math.prod(shape))
        data = data.view(*shape[:-1], -1)
        if kind.name in BLOCK_TYPES and len(shape) == 2:
            return Blocks(kind.name, _in_halves(data, stored.interleaved), shape[1])
        if kind.name in _FLOATS:
            return _in_halves(data.view(_FLOATS[kind.name]), stored.interleaved)
        return _in_halves(torch.from_numpy(gguf.dequantize(data.numpy(), kind)), stored.interleaved)

    def _take(self, name: str, *shape: int) -> Tensor:
        return dense(self._read(name))

    def _matrix(self, spec: LinearSpec, part: Projection) -> Matrix:
        """Every matrix is stored as [outputs, inputs], GPT-2's too."""
        return self._read(f"{part.name}.weight")

    def linear(self, spec: LinearSpec) -> Any:
        """No metadata says which projections have a bias."""
        parts = tuple(
            part._replace(bias=f"{part.name}.bias" in self._unread) for part in spec.parts
        )
        return super().linear(replace(spec, parts=parts))

    def norm(self, name: str, width: int, offset: float) -> Tensor:
        """The converter has added the offset."""
        return self.tensor(name, width)

    def decay_rates(self, name: str, heads: int) -> Tensor:
        """The converter has worked them out."""
        return self.tensor(name, heads)

    def rotary_settings(self) -> dict[str, Any]:
        factors: dict[str, Any] = {
            name: self._take(name).tolist() for name in ROPE_FACTORS if name in self._unread
        }
        if factors.keys() & {"short_factor", "long_factor"}:
            return factors | {"rope_type": "longrope", "attention_factor": 1.0}
        return factors

    def finish(self) -> str:
        assert not self.left_over, self.left_over
        return self._identity()


def _in_halves(rows: Tensor, head_dim: int) -> Tensor:
    """Undoes the interleaving of each head's halves. Whole rows move, so no value changes."""
    if not head_dim:
        return rows
    return rows.view(-1, head_dim // 2, 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)


def _check_readable(tensor: StoredTensor) -> None:
    """The package does not list the types that it dequantises."""
    kind = tensor.info.type
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise FatalError(
            f"{tensor.header.path}: tensor {tensor.info.name} is {kind.name}, "
            "which is not implemented"
        ) from None
