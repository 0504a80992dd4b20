"""Loads a model of any kind onto its device, with the runner that suits the two."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokenloom.runtime.model_config import TextConfig
from tokenloom_model.backends.devices import open_device
from tokenloom_model.backends.ops import Ops
from tokenloom_model.loading import is_native, load_model
from tokenloom_model.models.base import CausalModel
from tokenloom_model.models.whisper.alignment import read_alignment
from tokenloom_model.models.whisper.config import is_whisper, load_whisper
from tokenloom_model.precision import gpu_precision
from tokenloom_model.runners.aligner import Aligner
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.runners.runnable import Runnable
from tokenloom_model.runners.speech import SpeechRunner
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.settings import (
    CPU_SIZES,
    CPU_SPEECH_SIZES,
    EAGER_GPU_SIZES,
    GPU_SIZES,
    Sizes,
    WorkerSettings,
)


def open_device_for(folder: Path, settings: WorkerSettings, threads: int) -> Ops[Any, Any]:
    return open_device(settings, threads, partial(gpu_precision, folder))


def default_sizes(folder: Path, ops: Ops[Any, Any]) -> Sizes:
    if ops.device.type != "cuda":
        return CPU_SPEECH_SIZES if is_whisper(folder) else CPU_SIZES
    return GPU_SIZES if is_native(folder) else EAGER_GPU_SIZES


def open_model(
    folder: Path, settings: WorkerSettings, threads: int, on_read: Callable[[int, int], None]
) -> tuple[Runnable, Ops[Any, Any]]:
    if not (is_native(folder) or is_whisper(folder)):
        from tokenloom_model.models.transformers.loading import load_fallback  # Slow, and large.

        ops = open_device_for(folder, settings, 1)
        torch.set_num_threads(threads)  # The cores are torch's; the kernels only pick tokens.
        return load_fallback(folder, ops, on_read), ops
    ops = open_device_for(folder, settings, threads)
    new_runner: Callable[[int], Runner]
    if is_whisper(folder):
        whisper, identity, weight_bytes = load_whisper(folder, ops, on_read)
        alignment, shape = read_alignment(folder), whisper.cache_shape
        new_runner = partial(SpeechRunner, whisper, alignment, ops)
        block_bytes = ops.block_bytes(shape) + Aligner.block_bytes(alignment, shape)
    else:
        model, identity, weight_bytes = load_model(folder, ops, on_read)
        if settings.own_draft:
            ops.prepare_rough()
        new_runner = _text_runner(model, ops, folder, settings)
        block_bytes = ops.block_bytes(model.cache_shape)
    runnable = Runnable(
        new_runner=new_runner,
        identity=identity,
        weight_bytes=weight_bytes,
        block_bytes=block_bytes,
        backend=ops.name,
        family=ops.family,
        exact=ops.exact,
    )
    return runnable, ops


def _text_runner(
    model: CausalModel, ops: Ops[Any, Any], folder: Path, settings: WorkerSettings
) -> Callable[[int], Runner]:
    if not ops.name.startswith("cuda"):
        return partial(PagedRunner, model, ops)
    from tokenloom_model.backends.cuda.runner.runner import (  # Needs Triton.
        StaticRunner,
        StepLimits,
    )

    context = TextConfig(folder).context_length
    sizes = settings.sizes(default_sizes(folder, ops))
    limits = StepLimits(sizes.step_tokens, sizes.max_sequences, context)
    return partial(StaticRunner, model, ops, limits=limits)
