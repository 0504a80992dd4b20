"""Reads a checkpoint's safetensors files, a layer at a time, with no conversion on the way."""

import math
import re
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import read_stated
from tokenloom.runtime.model_files import CONFIG
from tokenloom_model.backends.ops import Ops
from tokenloom_model.weights.base import OnRead
from tokenloom_model.weights.named import NamedWeights
from tokenloom_model.weights.safetensors_files import StoredTensor, stored_tensors, weight_files
from tokenloom_model.weights.stacked_experts import unstacked, usual_name

FLOATS = ("F32", "F16", "BF16", "F64")
# The body's tensors have one of these in front, unless the body was saved without its head.
_PREFIX = re.compile(r"^(transformer\.|(ro)?berta?\.|(model\.)?(language_model\.(model\.)?)?)")
# The parts that see images or hear sound, in a model that is served for its text.
_OTHER_SENSES = (
    *("vision_tower.", "multi_modal_projector.", "visual.", "vision_embedder.", "embed_vision."),
    *("audio_tower.", "embed_audio."),
)
_HASHED_AT_ONCE = 1 << 17  # Few enough to stay in the processor's cache.
# Constants that older releases of transformers saved with the weights.
_BUFFERS: tuple[str, ...] = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_BUFFERS += ("embeddings.position_ids", "embeddings.token_type_ids")


class CheckpointWeights(NamedWeights[StoredTensor]):
    stored_bytes: int

    def __init__(self, folder: Path, ops: Ops[Any, Any], on_read: OnRead):
        super().__init__(ops, on_read)
        gpt_oss = read_stated(folder).get("model_type") == "gpt_oss"
        for path in weight_files(folder):
            for whole in stored_tensors(path):
                if is_for_text(name_of(whole.key)) and not whole.key.endswith(_BUFFERS):
                    self._unread |= {name_of(part.key): part for part in unstacked(whole, gpt_oss)}
        self.values, self.stored_bytes = self._size_of_unread()
        copied = (each for each in self._unread.values() if each.strides and each.strides[-1] > 1)
        self.unpacked_bytes = sum(each.itemsize * math.prod(each.shape) for each in copied)

    def _size_of_unread(self) -> tuple[int, int]:
        """In values and in bytes, if all are floats."""
        counts = [(math.prod(stored.shape), stored.dtype) for stored in self._unread.values()]
        size = sum(count * (2 if dtype.endswith("16") else 4) for count, dtype in counts)
        return sum(count for count, _ in counts), size

    def _take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            if packed := self._unread.get(f"{name}_packed"):
                raise FatalError(
                    f"tensor {packed.label} is quantised, but {CONFIG} has no quantization_config"
                )
            raise FatalError(f"the checkpoint has no tensor {name}")
        stored = self._unread.pop(name)
        tensor = stored.load(shape)
        if stored.dtype not in FLOATS:
            raise FatalError(f"tensor {stored.label} is {tensor.dtype}, which is not implemented")
        tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        self._note_read(name, digest_of(tensor), tensor.numel())
        return tensor

    def finish(self) -> str:
        if names := [self._unread[name].label for name in self.left_over]:
            raise FatalError(
                f"the checkpoint has {len(names)} tensors that this architecture does not use, "
                f"such as {', '.join(names[:3])}"
            )
        return self._identity()


def is_for_text(name: str) -> bool:
    return not name.startswith(_OTHER_SENSES)


def name_of(key: str) -> str:
    """As the layers ask for it."""
    name = usual_name(_PREFIX.sub("", key))
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


def digest_of(tensor: Tensor) -> str:
    """Of the values as float32, so that a fingerprint does not depend on the stored type."""
    digest = xxhash.xxh3_128()
    for piece in torch.split(tensor.flatten(), _HASHED_AT_ONCE):
        digest.update(piece.float().numpy().data)
    return digest.hexdigest()
