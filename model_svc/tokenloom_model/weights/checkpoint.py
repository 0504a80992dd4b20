"""Reads a checkpoint's safetensors files, one tensor in memory at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.model_files import WEIGHTS, WEIGHTS_INDEX, shard_names
from tokenloom_model.backends.ops import Ops
from tokenloom_model.weights.base import Join, Weights

# The body's tensors have one of these in front, unless the body was saved without its head.
_PREFIXES = ("transformer.", "model.")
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
    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: Callable[[int, int], None]):
        self._ops = ops
        self._on_read = on_read  # Called with the values read so far and in all.
        self._unread: dict[str, tuple[Path, str]] = {}
        self._digests: dict[str, str] = {}
        self._values_read = 0
        self.values = 0
        for path in weight_files(folder):
            with opened(path) as file:
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    if not key.endswith(_BUFFERS):
                        name = key.split(".", 1)[1] if key.startswith(_PREFIXES) else key
                        self._unread[name] = path, key
                        self.values += math.prod(file.get_slice(key).get_shape())

    def _take(self, name: str, *shape: int) -> Tensor:
        """A float32 tensor that may be a view of the file, for the back end to pack."""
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
        tensor = tensor.float()
        self._digests[name] = xxhash.xxh3_128_hexdigest(tensor.numpy().data)
        self._values_read += tensor.numel()
        self._on_read(self._values_read, self.values)
        return tensor

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._take(name, *shape).to(self._ops.device, copy=True)

    def linear(self, name: str, inputs: int, outputs: int, join: Join, gated: bool = False) -> Any:
        weight, bias = join(self._take)
        bias = None if bias is None else bias.to(self._ops.device, copy=True)
        return self._ops.prepare_linear(weight, bias, gated)

    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str = "lm_head"
    ) -> tuple[Any, Any]:
        """As in transformers, a tied head that is stored with values of its own keeps them."""
        name, head_name = f"{name}.weight", f"{head_name}.weight"
        if tied and name not in self._unread and head_name in self._unread:
            self._unread[name] = self._unread.pop(head_name)
        embedding = self._ops.prepare_linear(self._take(name, *shape))
        if tied and head_name not in self._unread:
            return embedding, embedding
        head = self._take(head_name, *shape)
        if self._digests[head_name] == self._digests[name]:
            del self._digests[head_name]
            return embedding, embedding
        return embedding, self._ops.prepare_linear(head)

    def finish(self) -> str:
        """The hash does not depend on the sharding."""
        if self._unread:
            names = sorted(key for _, key in self._unread.values())
            raise FatalError(
                f"the checkpoint has {len(names)} tensors that this architecture does not use, "
                f"such as {', '.join(names[:3])}"
            )
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())
