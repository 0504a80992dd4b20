"""Fills a transformers class with a checkpoint's weights."""

import json
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from tokenloom.runtime.errors import FatalError
from tokenloom_model.models.transformers.architecture import Architecture, refusing
from tokenloom_model.weights.base import OnRead
from tokenloom_model.weights.safetensors_files import stored_tensors, weight_files

# Masks and tables that older releases of transformers saved with the weights.
_BUFFERS = ("attn.bias", "attention.bias", ".masked_bias", ".causal_mask", ".inv_freq")


def load_module(
    architecture: Architecture,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    on_read: OnRead,
) -> tuple[Any, str]:
    """Returns the model, and an identity that differs whenever the weights or the options do."""
    tensors = _mapped_tensors(folder)
    options = architecture.config.to_dict()
    identity = _digest(tensors, on_read) + json.dumps(options, sort_keys=True, default=str)
    with refusing(f"the checkpoint does not load as a {architecture.name}"):
        module, report = architecture.model_class.from_pretrained(
            None,
            config=architecture.config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation=architecture.attention,
            ignore_mismatched_sizes=True,  # So that the report names them.
            output_loading_info=True,
        )
        _refuse_misfits(report)
        for parameter in module.parameters():  # Until now it may be a view of the file.
            parameter.data = parameter.data.to(device, copy=True)
        return module.to(device).eval(), identity


def _mapped_tensors(folder: Path) -> dict[str, Tensor]:
    stored = (each for path in weight_files(folder) for each in stored_tensors(path))
    return {each.key: each.load(each.shape) for each in stored}


def _digest(tensors: dict[str, Tensor], on_read: OnRead) -> str:
    digest = xxhash.xxh3_128()
    done, total = 0, sum(tensor.numel() for tensor in tensors.values())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        on_read(done := done + tensor.numel(), total)
    return digest.hexdigest()


def _refuse_misfits(report: dict[str, Any]) -> None:
    """transformers would fill the gaps with random values and go on."""
    if report["mismatched_keys"]:
        name, found, implied = min(report["mismatched_keys"])
        raise FatalError(
            f"tensor {name} has shape {list(found)}; config.json implies {list(implied)}"
        )
    if report["missing_keys"]:
        raise FatalError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
    if unused := sorted(key for key in report["unexpected_keys"] if not key.endswith(_BUFFERS)):
        raise FatalError(
            f"the checkpoint has {len(unused)} tensors that this architecture does not use, "
            f"such as {', '.join(unused[:3])}"
        )
