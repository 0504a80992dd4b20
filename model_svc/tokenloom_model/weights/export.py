"""Reads an export: layers as the CPU's kernels hold them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import AGAIN, MANIFEST, PACKED_WEIGHTS, read_manifest
from tokenloom_model.backends.cpu.weights import Linear
from tokenloom_model.backends.ops import NUMERICS_VERSION, Ops
from tokenloom_model.settings import ROUNDED_PRECISIONS
from tokenloom_model.weights.array_file import ArrayFile
from tokenloom_model.weights.base import LinearSpec, OnRead, Weights

PART = ":"  # Between a layer's name and that of one of its arrays.
# Fields of the manifest that the weights' file repeats, so that no edit can mislabel its numbers.
REPEATED = ("precision", "identity", "values", "numerics")


def layer_size(inputs: int, outputs: int, gated: bool) -> str:
    """For the file's metadata, since a layer's arrays are padded."""
    return f"{inputs} to {outputs}{', gated' if gated else ''}"


class ExportedWeights(Weights):
    """The CPU kernels use them in place. Other back ends unpack them and make their own."""

    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: OnRead):
        self.manifest = manifest = read_manifest(folder)
        if manifest.precision not in ("float32", ops.precision):
            raise FatalError(
                f"the export {folder} is in {manifest.precision}, "
                f"so it cannot run in a {ops.precision} worker"
            )
        if manifest.precision in ROUNDED_PRECISIONS and not ops.maps_exports:
            raise FatalError(
                f"the export {folder} is in {manifest.precision}, so it cannot run on {ops.name}; "
                "use the model that it was made from"
            )
        self.values = manifest.values
        self.in_place = ops.maps_exports and ops.precision == manifest.precision
        self.mapped_bytes = manifest.weights_bytes if self.in_place else 0
        self.unpacked_bytes = 0 if self.in_place else 4 * self.values
        self._ops = ops
        self._on_read = on_read
        self._path = folder / PACKED_WEIGHTS
        try:
            arrays, self._metadata = self._open().read()
        except ValueError as error:
            raise self._damaged(str(error)) from error
        for name in REPEATED:
            if (written := self._metadata.get(name)) != str(getattr(manifest, name)):
                raise FatalError(
                    f"{folder / MANIFEST}: {name} is {getattr(manifest, name)!r}, but "
                    f"{PACKED_WEIGHTS} was written with {written!r}; {AGAIN}"
                )
        self._unread: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, array in arrays.items():
            name, _, part = key.partition(PART)
            self._unread[name][part] = array
        self._count = len(self._unread)

    @property
    def unread(self) -> dict[str, dict[str, Tensor]]:
        return self._unread

    def _open(self) -> ArrayFile:
        expected = self.manifest.weights_bytes
        try:
            if (size := self._path.stat().st_size) != expected:
                raise self._damaged(f"it has {size} bytes, and {MANIFEST} says {expected}")
            file = ArrayFile(self._path)
        except FileNotFoundError as error:
            folder = self._path.parent
            raise FatalError(f"the export {folder} has no {PACKED_WEIGHTS}; {AGAIN}") from error
        except OSError as error:
            raise FatalError(f"cannot read {self._path}: {error.strerror}") from error
        if file.checksum() != self.manifest.weights_xxh128:
            raise self._damaged(f"it does not match weights_xxh128 in {MANIFEST}")
        return file

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._take(name).get("")
        if tensor is None or tensor.shape != shape or tensor.dtype != torch.float32:
            raise self._unlike_config(f"{name} is not a float32 tensor of shape {list(shape)}")
        return tensor if self.in_place else tensor.to(self._ops.device, copy=True)

    def linear(self, spec: LinearSpec) -> Any:
        return self._layer(spec.name, spec.inputs, spec.outputs, spec.gated, spec.precise)

    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str
    ) -> tuple[Any, Any]:
        embedding = self._layer(name, shape[1], shape[0], False)
        if head_name not in self._unread:
            return embedding, embedding
        return embedding, self._layer(head_name, shape[1], shape[0], False)

    def finish(self) -> str:
        if unused := self.left_over:
            names = ", ".join(unused[:3])
            raise self._unlike_config(f"{len(unused)} tensors are not used, such as {names}")
        manifest = self.manifest
        if manifest.precision == "float32" or manifest.numerics == NUMERICS_VERSION:
            return manifest.identity
        # This release might round the source's weights another way.
        return f"{manifest.identity} rounded by {manifest.numerics}"

    def _layer(
        self, name: str, inputs: int, outputs: int, gated: bool, precise: bool = False
    ) -> Any:
        arrays, ops = self._take(name), self._ops
        if (size := self._metadata.get(name)) != (needed := layer_size(inputs, outputs, gated)):
            raise self._unlike_config(f"in {name}, the size is {size}, not {needed}")
        try:
            if self.in_place:
                return ops.restore_linear(inputs, outputs, gated, arrays)
            weight, bias = Linear(inputs, outputs, gated, arrays).dense()
        except ValueError as error:
            raise self._unlike_config(f"in {name}, {error}") from error
        bias = None if bias is None else bias.to(ops.device, copy=True)
        return ops.prepare_linear([weight], bias, gated, precise)

    def _take(self, name: str) -> dict[str, Tensor]:
        if name not in self._unread:
            raise self._unlike_config(f"there is no {name}")
        arrays = self._unread.pop(name)
        self._on_read(self._count - len(self._unread), self._count)
        return arrays

    def _damaged(self, how: str) -> FatalError:
        return FatalError(f"{self._path} is damaged: {how}; {AGAIN}")

    def _unlike_config(self, how: str) -> FatalError:
        return FatalError(f"{self._path} is not of the model that config.json describes: {how}")
