"""Reads PEFT's LoRA files, and hands each linear layer the matrices that change it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from tokenloom.runtime.adapters import MERGE, hub_id_of, plain_name, read_adapter_config
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import copy_at_hand
from tokenloom.runtime.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, has_weights
from tokenloom_model.backends.ops import FlatBatch, Lora
from tokenloom_model.weights.base import LinearSpec, Scope
from tokenloom_model.weights.checkpoint import FLOATS, digest_of, is_for_text, name_of
from tokenloom_model.weights.safetensors_files import StoredTensor, stored_tensors, weight_files

_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_FINAL_NORMS = ("norm.weight", "ln_f.weight")


class Adapter:
    def __init__(self, folder: Path):
        self._folder, self._config = folder, read_adapter_config(folder)
        self._unread: dict[str, tuple[str, dict[str, StoredTensor]]] = {}  # With PEFT's name.
        self._digests: dict[str, object] = {}
        if not (path := folder / ADAPTER_WEIGHTS).exists():
            raise FatalError(
                f"{folder} has no {ADAPTER_WEIGHTS}; pickled weights are never loaded, so save the "
                "adapter again with PEFT's save_pretrained"
            )
        for tensor in stored_tensors(path):
            if not (key := _KEY.fullmatch(tensor.key)):
                raise FatalError(
                    f"{path} has {tensor.key}, and only LoRA on the linear layers between the "
                    f"embedding and the head is implemented; {MERGE}"
                )
            if is_for_text(name := name_of(key[1])):
                self._unread.setdefault(name, (key[1], {}))[1][key[2]] = tensor
        if not self._unread:
            raise FatalError(f"{path} has no tensor for the layers that generate text")

    def take(self, name: str, inputs: int, outputs: int, first: int) -> Lora | None:
        if name not in self._unread:
            return None
        module, stored = self._unread.pop(name)
        rank, scale = self._config.rank_of(module), self._config.scale_of(module)
        down = self._matrix(module, "A", stored, (rank, inputs))
        up = self._matrix(module, "B", stored, (outputs, rank))
        self._digests[name] = scale, digest_of(down), digest_of(up)
        return Lora(first, down, up, scale)

    def finish(self) -> str:
        """Refuses tensors left over, and returns a hash of all that decides its answers."""
        if modules := [module for module, _ in self._unread.values()]:
            if any(re.search(r"\b(experts|lm_head|linear_attn)\b", each) for each in modules):
                why = f"which cannot be adapted here; {MERGE}"
            else:
                why = f"which the model lacks, so it is for another base model{self._its_base}"
            raise FatalError(f"the adapter {self._folder} changes {modules[0]}, {why}")
        return xxhash.xxh3_128_hexdigest(repr(sorted(self._digests.items())).encode())

    def check_base(self, model: Path) -> None:
        """By the last norm, which quantising leaves alone, if both are here; or else by name."""
        named = self._config.base
        base = copy_at_hand(named, self._config.revision)
        own = _final_norm(base) if base else None
        if own is not None and (served := _final_norm(model)) is not None:
            same = own.shape == served.shape and torch.allclose(own, served, 2**-8, 1e-6)
        else:
            is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", named) and not Path(named).exists()
            served_id = hub_id_of(model)
            same = not (is_hub_id and served_id) or plain_name(named) == plain_name(served_id)
        if not same:
            raise FatalError(
                f"the adapter {self._folder} is for another base model{self._its_base}, and not "
                f"{hub_id_of(model) or model}; serve that one, or if they are the same, correct "
                f"base_model_name_or_path in {ADAPTER_CONFIG}"
            )

    @property
    def _its_base(self) -> str:
        return f", {self._config.base}" if self._config.base else ""

    def _matrix(
        self, module: str, half: str, stored: dict[str, StoredTensor], shape: tuple[int, int]
    ) -> Tensor:
        label = f"{module}.lora_{half} of the adapter {self._folder}"
        if not (found := stored.get(half)) or found.dtype not in FLOATS:
            raise FatalError(f"{label} is {found.dtype if found else 'missing'}; it must be floats")
        if found.shape != shape:
            rank = 0 if half == "A" else 1
            why = f"it is for another base model{self._its_base}"
            if found.shape[rank : rank + 1] != shape[rank : rank + 1]:
                why = f"its {ADAPTER_CONFIG} gives another rank"
            raise FatalError(f"{label} has shape {list(found.shape)} and not {list(shape)}: {why}")
        matrix = found.load(shape)
        if not (matrix := matrix.float() if found.dtype == "F64" else matrix).isfinite().all():
            raise FatalError(f"{label} has values that are not finite")
        return matrix


def _final_norm(folder: Path) -> Tensor | None:
    if (folder / CONFIG).exists() and has_weights(folder):
        for path in filter(Path.exists, weight_files(folder)):
            for tensor in stored_tensors(path):
                if name_of(tensor.key) in _FINAL_NORMS:
                    return tensor.load(tensor.shape).float()
    return None


class Adapters:
    """A model's adapters, and while it runs, which of them each token has."""

    def __init__(self, each: Sequence[Adapter]):
        self.each = each
        self._batch: FlatBatch | None = None

    def loras_for(self, at: Scope, spec: LinearSpec) -> Any:
        """What the back end makes of them, or None if no adapter changes the layer."""
        if at.weights.tiles_value_heads and ".linear_attn." in spec.name:
            return None  # The file has these layers' heads in another order.
        each = [list(_loras_of(adapter, spec)) for adapter in self.each]
        return at.ops.prepare_loras(each, spec.gated) if any(each) else None

    @contextmanager
    def applied_to(self, batch: FlatBatch) -> Iterator[None]:
        self._batch = batch
        try:
            yield
        finally:
            self._batch = None

    def of_rows(self, x: Tensor) -> Tensor | None:
        """`x` has all the batch's tokens, or only those that are wanted."""
        if not self._batch or self._batch.adapters is None:
            return None
        whole = x.shape[0] == self._batch.adapters.shape[0]
        return self._batch.adapters if whole else self._batch.wanted_adapters


def _loras_of(adapter: Adapter, spec: LinearSpec) -> Iterator[Lora]:
    first = 0
    for part in spec.parts:
        if lora := adapter.take(part.name, spec.inputs, part.outputs, first):
            if spec.gated and len(spec.parts) == 1:
                yield lora._replace(up=lora.up[: spec.outputs])
                lora = lora._replace(first=spec.outputs, up=lora.up[spec.outputs :])
            yield lora
        first += part.outputs
