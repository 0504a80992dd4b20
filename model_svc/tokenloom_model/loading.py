"""Builds the model that a folder describes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import is_export
from tokenloom.runtime.model_config import class_defaults, read_stated
from tokenloom_model.backends.ops import Ops
from tokenloom_model.config import Config
from tokenloom_model.models.base import CausalModel
from tokenloom_model.models.gpt2 import Gpt2
from tokenloom_model.models.llama import Llama
from tokenloom_model.models.llama_shape import CLASS_SIZES
from tokenloom_model.weights.base import Weights
from tokenloom_model.weights.checkpoint import CheckpointWeights
from tokenloom_model.weights.export import ExportedWeights

ARCHITECTURES: dict[str, Callable[[Config, Weights, Ops[Any, Any]], CausalModel]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
}
# transformers also takes GPT-2's sizes under the usual names, and lets those win.
_GPT2_NAMES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_CAUSAL_CLASSES = ("ForCausalLM", "Model")
ModelT = TypeVar("ModelT")


class Loaded(NamedTuple):
    model: CausalModel
    identity: str  # Differs whenever the weights or the options do.
    weight_bytes: int


def is_native(folder: Path) -> bool:
    return Config(read_stated(folder)).get("model_type", "") in ARCHITECTURES


def with_class_sizes(stated: dict[str, Any]) -> dict[str, Any]:
    """A model's constructor knows its other defaults."""
    defaults = class_defaults(stated.get("model_type"))
    names = CLASS_SIZES if ARCHITECTURES.get(str(stated.get("model_type"))) is Llama else ()
    return {name: defaults[name] for name in ("vocab_size", *names) if name in defaults} | stated


def read_config(folder: Path) -> Config:
    """Refuses what no native model runs."""
    values = with_class_sizes(read_stated(folder))
    if values.get("model_type") == "gpt2":
        values |= {own: values.pop(name) for name, own in _GPT2_NAMES.items() if name in values}
    config = Config(values)
    config.choice("model_type", ARCHITECTURES)
    config.refuse_unimplemented()
    classes: list[object] = config.get("architectures", [])
    if not all(str(name).endswith(_CAUSAL_CLASSES) for name in classes):
        raise config.refusal("architectures", "which is not a text generation model")
    return config


def refuse_if_too_large(values: int, ops: Ops[Any, Any]) -> None:
    needed = values * getattr(torch, ops.precision).itemsize
    if needed > (available := ops.available_memory()):
        raise FatalError(
            f"the weights take {needed >> 20} MiB in {ops.precision} "
            f"and only {available >> 20} MiB of memory is available"
        )


def open_weights(folder: Path, ops: Ops[Any, Any], on_read: Callable[[int, int], None]) -> Weights:
    weights = (ExportedWeights if is_export(folder) else CheckpointWeights)(folder, ops, on_read)
    refuse_if_too_large(weights.values, ops)
    return weights


def load_model(
    folder: Path, ops: Ops[Any, Any], on_read: Callable[[int, int], None] = lambda done, total: None
) -> Loaded:
    config = read_config(folder)
    build = config.choice("model_type", ARCHITECTURES)
    return Loaded(*build_model(build, config, folder, ops, on_read))


def build_model(
    build: Callable[[Config, Weights, Ops[Any, Any]], ModelT],
    config: Config,
    folder: Path,
    ops: Ops[Any, Any],
    on_read: Callable[[int, int], None],
) -> tuple[ModelT, str, int]:
    """Returns the fields of `Loaded`, for a model of any kind."""
    weights = open_weights(folder, ops, on_read)
    model = build(config, weights, ops)
    config.report_unknown()
    del config.used["architectures"]
    identity = weights.finish() + json.dumps(config.used, sort_keys=True)
    return model, identity, weights.values * ops.dtype.itemsize
