"""From a model folder or a GGUF file to a model on its device."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokenloom.runtime.adapters import MERGE
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import is_export
from tokenloom.runtime.model_config import read_stated
from tokenloom.runtime.model_files import is_gguf
from tokenloom.runtime.pooling_config import read_pooling
from tokenloom_model.backends.devices import open_device
from tokenloom_model.backends.ops import Ops
from tokenloom_model.calibration import round_by_turns, round_weights
from tokenloom_model.config import Config
from tokenloom_model.loaded import (
    LoadedModel,
    NewRunner,
    bytes_to_load,
    refuse_if_the_host_lacks_room,
    refuse_if_too_large,
)
from tokenloom_model.models.base import CausalModel, Model
from tokenloom_model.models.bert import Bert, Roberta
from tokenloom_model.models.gemma3 import Gemma3
from tokenloom_model.models.gemma4 import Gemma4, Gemma4Unified
from tokenloom_model.models.gpt2 import Gpt2
from tokenloom_model.models.gpt_oss import GptOss
from tokenloom_model.models.llama import Llama, Mistral, Qwen
from tokenloom_model.models.llama_moe import Mixtral, Qwen3Moe
from tokenloom_model.models.phi3 import Phi3
from tokenloom_model.models.pooled import Pooled, reads_in_chunks
from tokenloom_model.models.qwen3_5 import Qwen35, Qwen35Moe
from tokenloom_model.models.smollm3 import SmolLm3
from tokenloom_model.models.whisper.aligner import Aligner
from tokenloom_model.models.whisper.config import read_alignment
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.models.whisper.runner import SpeechRunner
from tokenloom_model.precision import gpu_precision
from tokenloom_model.runners.pooling import PoolingRunner
from tokenloom_model.scheduling.costs import DENSE, Sparsity
from tokenloom_model.settings import (
    CPU_POOLING_SIZES,
    CPU_SIZES,
    CPU_SPEECH_SIZES,
    EAGER_GPU_SIZES,
    GPU_SIZES,
    ROUNDED_PRECISIONS,
    Sizes,
    WorkerSettings,
)
from tokenloom_model.weights.adapters import Adapter, Adapters
from tokenloom_model.weights.base import OnRead, Scope, Weights
from tokenloom_model.weights.checkpoint import CheckpointWeights
from tokenloom_model.weights.export import ExportedWeights
from tokenloom_model.weights.quantised.checkpoint import QuantisedWeights
from tokenloom_model.weights.quantised.methods import read_quantisation

_log = logging.getLogger(__name__)
FAMILIES: dict[str, type[Model]] = {
    **dict.fromkeys(("gemma3", "gemma3_text"), Gemma3),
    **dict.fromkeys(("gemma4", "gemma4_text"), Gemma4),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), Gemma4Unified),
    "bert": Bert,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen,
    "qwen3": Qwen,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Qwen35),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), Qwen35Moe),
    "qwen3_moe": Qwen3Moe,
    **dict.fromkeys(("roberta", "xlm-roberta"), Roberta),
    "smollm3": SmolLm3,
    "whisper": Whisper,
}


def family_of(folder: Path) -> type[Model] | None:
    """None: it has no native model, and runs through its class in transformers."""
    stated = read_stated(folder)
    family = FAMILIES.get(Config(stated).get("model_type", ""))
    family = family if family and family.runs(stated) else None
    if family in (None, Whisper) and read_pooling(folder):
        raise FatalError(
            f"{folder} embeds or reranks with model_type {stated.get('model_type')!r}, which is "
            "not implemented; there are bert, roberta, xlm-roberta, and the native text models "
            "such as qwen3"
        )
    return family


def is_native_text(folder: Path) -> bool:
    """Whether it generates."""
    family = family_of(folder)
    return family is not None and issubclass(family, CausalModel) and not read_pooling(folder)


def is_quantised(folder: Path) -> bool:
    if is_gguf(folder):
        from tokenloom_model.weights.gguf import has_blocks  # It loads `gguf`.

        return has_blocks(folder)
    return read_quantisation(folder) is not None


def open_device_for(folder: Path, settings: WorkerSettings, threads: int) -> Ops[Any, Any]:
    native = family_of(folder) is not None
    quantised = native and is_quantised(folder)
    on_a_gpu = partial(gpu_precision, folder, quantised or settings.precision in ROUNDED_PRECISIONS)
    if read_pooling(folder):
        settings = replace(settings, screen_head=False)
    ops = open_device(settings, threads if native else 1, on_a_gpu, quantised)
    if not native:
        torch.set_num_threads(threads)  # The cores are torch's; the kernels only pick tokens.
    return ops


def default_sizes(folder: Path, ops: Ops[Any, Any]) -> Sizes:
    if ops.device.type == "cpu":
        if read_pooling(folder):
            return CPU_POOLING_SIZES
        return CPU_SPEECH_SIZES if family_of(folder) is Whisper else CPU_SIZES
    return GPU_SIZES if is_native_text(folder) else EAGER_GPU_SIZES


def check_model(folder: Path, settings: WorkerSettings) -> None:
    """Refuses what can be told without the weights."""
    if family := family_of(folder):
        family.read_config(folder)
        read_quantisation(folder)
    else:
        from tokenloom_model.models.transformers.loading import check_fallback  # Slow, and large.

        check_fallback(folder, open_device_for(folder, settings, 1))


def check_adaptable(folder: Path) -> None:
    if not is_native_text(folder):
        raise FatalError(
            f"adapters run only on the native models that generate text, and {folder} is not one; "
            f"if the adapter is this model's, {MERGE}"
        )


def open_weights(folder: Path, ops: Ops[Any, Any], on_read: OnRead) -> Weights:
    weights: Weights
    if is_gguf(folder):
        from tokenloom_model.weights.gguf import GgufWeights  # It loads `gguf`.

        weights = GgufWeights(folder, ops, on_read)
    elif is_export(folder):
        weights = ExportedWeights(folder, ops, on_read)
    elif scheme_of := read_quantisation(folder):
        weights = QuantisedWeights(folder, ops, on_read, scheme_of)
        weights.quantised = True
    else:
        weights = CheckpointWeights(folder, ops, on_read)
    if weights.quantised and ops.precision in ROUNDED_PRECISIONS:
        _log.warning(
            "%s is quantised already, so --precision %s rounds only its float tensors",
            *(folder, ops.precision),
        )
    refuse_if_too_large(bytes_to_load(weights, ops), ops)
    refuse_if_the_host_lacks_room(weights, ops)
    return weights


def load_model(
    folder: Path,
    ops: Ops[Any, Any],
    on_read: OnRead = lambda done, total: None,
    predicts: bool = False,
    adapters: Sequence[Adapter] = (),
) -> LoadedModel:
    """If it `predicts`, it loads a checkpoint's multi-token predictor too."""
    if not (family := family_of(folder)):
        from tokenloom_model.models.transformers.loading import load_fallback

        return load_fallback(folder, ops, on_read)
    config = family.read_config(folder)
    weights = open_weights(folder, ops, on_read)
    at, pooled = Scope(weights, ops, adapters=Adapters(adapters) if adapters else None), None
    if pooling := read_pooling(folder):
        assert issubclass(family, Bert | CausalModel)
        pooled = Pooled(family, config, at, pooling)
    model = pooled.body if pooled else family(config, at)
    model.adapters, digests = at.adapters, tuple(each.finish() for each in adapters)
    config.report_unknown()
    del config.used["architectures"]
    identity = weights.finish() + json.dumps(config.used, sort_keys=True)
    if predicts and not pooled:
        model.load_predictor(at)
    ops.check_layers(
        [layer.spec for layer in model.attention_layers],
        [layer.spec for layer in model.recurrent_layers],
    )
    round_weights(model, folder)
    new_runner, block_bytes = _runners(pooled or model, folder, config)
    return LoadedModel(
        ops=ops,
        new_runner=new_runner,
        identity=identity,
        weight_bytes=ops.weight_bytes(weights.values),
        block_bytes=block_bytes + ops.block_bytes(model.cache_shape),
        backend=ops.name,
        family=ops.family,
        exact=ops.exact,
        layout=model.layout,
        mapped_bytes=weights.mapped_bytes,
        round_drafts=partial(round_by_turns, model, folder),
        gains_by_a_copy=model.gains_by_a_copy and not pooled,
        whole_texts=bool(pooling and not reads_in_chunks(family, pooling)),
        sparsity=_sparsity(model, weights.values),
        adapters=digests,
    )


def _sparsity(model: Model, values: int) -> Sparsity:
    if not isinstance(model, CausalModel):
        return DENSE
    in_experts = sum(each.values for each in model.experts)
    chance = max((each.chance for each in model.experts), default=1.0)
    read = values - model.unread_values - (1 - chance) * in_experts
    return Sparsity(read / values, chance * in_experts / read, chance)


def _runners(model: Model | Pooled, folder: Path, config: Config) -> tuple[NewRunner, int]:
    """What makes the model's runner, and the bytes that it adds to each block of the cache."""
    if isinstance(model, Pooled):
        return partial(PoolingRunner, model), 0
    if isinstance(model, Whisper):
        heads = read_alignment(folder, config)
        queries = Aligner.block_bytes(heads, model.cache_shape)
        return partial(SpeechRunner, model, heads), queries
    assert isinstance(model, CausalModel)
    return partial(model.ops.new_runner, model), 0
