"""Reads a checkpoint's safetensors files, a layer at a time, with no conversion on the way."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.model_files import WEIGHTS, WEIGHTS_INDEX, shard_names
from tokenloom_model.backends.ops import Ops
from tokenloom_model.weights.base import OnRead
from tokenloom_model.weights.named import NamedWeights

FLOATS = ("F32", "F16", "BF16", "F64")
# The body's tensors have one of these in front, unless the body was saved without its head.
_PREFIX = re.compile(r"^(transformer\.|(model\.)?(language_model\.(model\.)?)?)")
# The parts that see images, in a model that is served for its text.
_VISION = ("vision_tower.", "multi_modal_projector.")
_HASHED_AT_ONCE = 1 << 17  # Few enough to stay in the processor's cache.
# Constants that older releases of transformers saved with the weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise FatalError(f"cannot read {path}: {first_line(error)}") from error


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in shard_names(folder / WEIGHTS_INDEX)]
    raise FatalError(
        f"{folder} has no {WEIGHTS}; pickled weights such as pytorch_model.bin are never loaded, "
        "so save the model again with transformers' save_pretrained"
    )


class StoredTensor(NamedTuple):
    path: Path
    key: str
    dtype: str  # As safetensors names it.
    shape: tuple[int, ...]

    def load(self, *shapes: tuple[int, ...]) -> Tensor:
        """It must have one of `shapes`. It may be a view of the file."""
        if self.shape not in shapes:
            raise FatalError(
                f"tensor {self.key} has shape {list(self.shape)}; "
                f"config.json implies {list(shapes[0])}"
            )
        # Opened for each tensor, so that the pages read so far do not stay mapped.
        with opened(self.path) as file:
            tensor: Tensor = file.get_tensor(self.key)
        return tensor


class CheckpointWeights(NamedWeights[StoredTensor]):
    stored_bytes: int

    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: OnRead):
        super().__init__(ops, on_read)
        for path in weight_files(folder):
            with opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    name = _PREFIX.sub("", key)
                    if not (key.endswith(_BUFFERS) or name.startswith(_VISION)):
                        stored = file.get_slice(key)
                        dtype, shape = stored.get_dtype(), tuple(stored.get_shape())
                        self._unread[name] = StoredTensor(path, key, dtype, shape)
        self.values, self.stored_bytes = self._size_of_unread()

    def _size_of_unread(self) -> tuple[int, int]:
        """In values and in bytes, if all are floats."""
        counts = [(math.prod(stored.shape), stored.dtype) for stored in self._unread.values()]
        size = sum(count * (2 if dtype.endswith("16") else 4) for count, dtype in counts)
        return sum(count for count, _ in counts), size

    def _take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise FatalError(f"the checkpoint has no tensor {name}")
        stored = self._unread.pop(name)
        tensor = stored.load(shape)
        if stored.dtype not in FLOATS:
            raise FatalError(f"tensor {stored.key} is {tensor.dtype}, which is not implemented")
        tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        self._note_read(name, _digest(tensor), tensor.numel())
        return tensor

    def finish(self) -> str:
        if self._unread:
            names = sorted(stored.key for stored in self._unread.values())
            raise FatalError(
                f"the checkpoint has {len(names)} tensors that this architecture does not use, "
                f"such as {', '.join(names[:3])}"
            )
        return self._identity()


def _digest(tensor: Tensor) -> str:
    """Of the values as float32, so that a fingerprint does not depend on the stored type."""
    digest = xxhash.xxh3_128()
    for piece in torch.split(tensor.flatten(), _HASHED_AT_ONCE):
        digest.update(piece.float().numpy().data)
    return digest.hexdigest()
