"""From a model folder to a warm engine."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokenloom.runtime.checkpoint import ModelCard, read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.progress import Progress, no_progress
from tokenloom.runtime.resources import available_cores
from tokenloom_model.engine import Engine
from tokenloom_model.kernels.cpu.memory import keep_freed_memory
from tokenloom_model.kernels.ops import NUMERICS_VERSION, Ops
from tokenloom_model.kernels.select import open_backend
from tokenloom_model.models.loading import is_native, load_model, read_config
from tokenloom_model.models.whisper_loading import is_whisper, load_whisper, read_whisper_config
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.runners.runnable import Runnable
from tokenloom_model.runners.speech import SpeechRunner
from tokenloom_model.scheduling.blocks import BLOCK_SIZE, BlockPool, blocks_for
from tokenloom_model.scheduling.clips import CLIP_BLOCKS
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.warm_up import warm_up

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    name: str
    card: ModelCard
    engine: Engine
    fingerprint: str
    backend: str
    precision: str
    exact: bool
    prefix_cache: bool


def check(folder: Path, settings: WorkerSettings) -> None:
    """Refuses a model that its small files rule out, so that its weights need not be fetched."""
    if is_native(folder):
        read_config(folder)
    elif is_whisper(folder):
        read_whisper_config(folder)
    else:
        from tokenloom_model.fallback.loading import check_fallback

        check_fallback(folder, open_backend(settings.backend, 1))
    read_card(folder)


def _open_model(
    folder: Path, settings: WorkerSettings, threads: int, on_read: Callable[[int, int], None]
) -> tuple[Runnable, Ops[Any, Any]]:
    if not (is_native(folder) or is_whisper(folder)):
        from tokenloom_model.fallback.loading import load_fallback  # Slow, and large.

        ops = open_backend(settings.backend, 1)
        torch.set_num_threads(threads)  # The cores are torch's; the kernels only pick tokens.
        return load_fallback(folder, ops, on_read), ops
    ops = open_backend(settings.backend, threads)
    new_runner: Callable[[int], Runner]
    if is_whisper(folder):
        whisper, identity, weight_bytes = load_whisper(folder, ops, on_read)
        new_runner, cache_shape = partial(SpeechRunner, whisper, ops), whisper.cache_shape
    else:
        model, identity, weight_bytes = load_model(folder, ops, on_read)
        new_runner, cache_shape = partial(PagedRunner, model, ops), model.cache_shape
    runnable = Runnable(
        new_runner=new_runner,
        identity=identity,
        weight_bytes=weight_bytes,
        block_bytes=ops.block_bytes(cache_shape),
        backend=ops.name,
        family=ops.family,
        exact=ops.exact,
    )
    return runnable, ops


def load(
    name: str, folder: Path, settings: WorkerSettings, progress: Progress = no_progress
) -> LoadedModel:
    threads = settings.threads or available_cores()
    model, ops = _open_model(folder, settings, threads, partial(progress, f"Loading {name}"))
    card = read_card(folder)
    keep_freed_memory()

    block_bytes = model.block_bytes
    row_tokens = card.context_length + (CLIP_BLOCKS * BLOCK_SIZE if card.speech else 0)
    blocks = cache_blocks(settings, block_bytes, row_tokens, ops.available_memory())
    if card.speech and blocks < blocks_for(row_tokens):
        raise FatalError(
            f"the KV cache holds {blocks * BLOCK_SIZE} tokens and one window of speech takes "
            f"{row_tokens}; raise --kv-cache-tokens or --memory-fraction"
        )
    if blocks * BLOCK_SIZE < card.context_length:
        _log.warning(
            "The KV cache holds %d tokens, so it cannot run the whole context of %d",
            *(blocks * BLOCK_SIZE, card.context_length),
        )
    runner = model.new_runner(blocks)
    progress(f"Warming up {name}", 0, 1)
    warm_up(runner, card, blocks, settings.step_tokens)
    progress(f"Warming up {name}", 1, 1)

    pool = BlockPool(blocks, unused_blocks(settings, block_bytes, model.weight_bytes))
    engine = Engine(Scheduler(pool, settings.step_tokens, settings.max_sequences), runner)
    parts = (
        model.identity,
        card.tokenizer_hash,
        settings.precision,
        model.family,
        NUMERICS_VERSION,
    )
    fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    _log.info(
        "Loaded %s on %s: %d threads, a KV cache of %d tokens (up to %d MiB)",
        *(name, model.backend, threads, blocks * BLOCK_SIZE, blocks * block_bytes >> 20),
    )
    return LoadedModel(
        name,
        card,
        engine,
        fingerprint,
        model.backend,
        settings.precision,
        model.exact,
        settings.prefix_cache,
    )


def cache_blocks(settings: WorkerSettings, block_bytes: int, context: int, available: int) -> int:
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens)
        if blocks * block_bytes > available:
            raise FatalError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} takes {blocks * block_bytes >> 20} "
                f"MiB and only {available >> 20} MiB of memory is available"
            )
        return blocks
    blocks = int(available * settings.memory_fraction) // block_bytes
    if blocks == 0:
        raise FatalError(f"no memory is left for the KV cache: {available >> 20} MiB is available")
    return min(blocks, settings.max_sequences * blocks_for(context))


def unused_blocks(settings: WorkerSettings, block_bytes: int, weight_bytes: int) -> int:
    """How many blocks the prefix cache may keep while no request uses them.

    Unless a size was asked for, it is in proportion to the model, so that a small model does not
    creep up to half of a large machine's memory.
    """
    if not settings.prefix_cache:
        return 0
    tokens = settings.prefix_cache_tokens or settings.kv_cache_tokens
    return blocks_for(tokens) if tokens else max(weight_bytes * 3 // 4, 64 << 20) // block_bytes
