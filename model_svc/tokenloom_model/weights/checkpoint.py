"""Reads a checkpoint's safetensors files, a layer at a time, with no conversion on the way."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.model_files import WEIGHTS, WEIGHTS_INDEX, shard_names
from tokenloom_model.backends.ops import Ops
from tokenloom_model.weights.base import LinearSpec, OnRead, Projection, Stored, Weights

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


class CheckpointWeights(Weights):
    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: OnRead):
        self._ops = ops
        self._on_read = on_read
        self._unread: dict[str, tuple[Path, str]] = {}
        self._digests: dict[str, str] = {}
        self._values_read = 0
        self.values = self.stored_bytes = 0
        for path in weight_files(folder):
            with opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    name = _PREFIX.sub("", key)
                    if not (key.endswith(_BUFFERS) or name.startswith(_VISION)):
                        self._unread[name] = path, key
                        stored = file.get_slice(key)
                        self.values += (count := math.prod(stored.get_shape()))
                        self.stored_bytes += count * (2 if stored.get_dtype().endswith("16") else 4)

    def _take(self, name: str, *shape: int) -> Tensor:
        """It may be a view of the file."""
        if name not in self._unread:
            raise FatalError(f"the checkpoint has no tensor {name}")
        path, key = self._unread.pop(name)
        # Opened for each tensor, so that the pages read so far do not stay mapped.
        with opened(path) as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise FatalError(
                f"tensor {key} has shape {list(tensor.shape)}; config.json implies {list(shape)}"
            )
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise FatalError(f"tensor {key} is {tensor.dtype}, which is not implemented")
        tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        self._digests[name] = _digest(tensor)
        self._values_read += tensor.numel()
        self._on_read(self._values_read, self.values)
        return tensor

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._take(name, *shape).to(self._ops.device, torch.float32, copy=True)

    def linear(self, spec: LinearSpec) -> Any:
        matrices = [self._matrix(spec, part) for part in spec.parts]
        biased = any(part.bias for part in spec.parts)
        bias = torch.cat([self._bias(part) for part in spec.parts]) if biased else None
        return self._ops.prepare_linear(matrices, bias, spec.gated)

    def _matrix(self, spec: LinearSpec, part: Projection) -> Tensor:
        name = f"{part.name}.weight"
        if spec.stored is Stored.COLUMNS:
            return self._take(name, spec.inputs, part.outputs).T
        if spec.stored is Stored.THREE_TAPS:
            return self._take(name, part.outputs, spec.inputs // 3, 3).transpose(1, 2).flatten(1)
        return self._take(name, part.outputs, spec.inputs)

    def _bias(self, part: Projection) -> Tensor:
        if part.bias:
            return self.tensor(f"{part.name}.bias", part.outputs)
        return torch.zeros(part.outputs, device=self._ops.device)

    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str
    ) -> tuple[Any, Any]:
        """As in transformers, a tied head that is stored with values of its own keeps them."""
        name, head_name = f"{name}.weight", f"{head_name}.weight"
        if tied and name not in self._unread and head_name in self._unread:
            self._unread[name] = self._unread.pop(head_name)
        embedding = self._ops.prepare_linear([self._take(name, *shape)])
        if tied and head_name not in self._unread:
            return embedding, embedding
        head = self._take(head_name, *shape)
        if self._digests[head_name] == self._digests[name]:
            del self._digests[head_name]
            return embedding, embedding
        return embedding, self._ops.prepare_linear([head])

    def finish(self) -> str:
        """The hash does not depend on the sharding."""
        if self._unread:
            names = sorted(key for _, key in self._unread.values())
            raise FatalError(
                f"the checkpoint has {len(names)} tensors that this architecture does not use, "
                f"such as {', '.join(names[:3])}"
            )
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())


def _digest(tensor: Tensor) -> str:
    """Of the values as float32, so that a fingerprint does not depend on the stored type."""
    digest = xxhash.xxh3_128()
    for piece in torch.split(tensor.flatten(), _HASHED_AT_ONCE):
        digest.update(piece.float().numpy().data)
    return digest.hexdigest()
