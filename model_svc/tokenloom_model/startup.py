"""From a model folder to a warm engine."""

import contextlib
import hashlib
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom.runtime.checkpoint import ModelCard, read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.grammars import GrammarError, Grammars
from tokenloom.runtime.matching import Matchers
from tokenloom.runtime.progress import Progress, no_progress
from tokenloom.runtime.resources import available_cores
from tokenloom.runtime.tokenizer_loading import load_tokenizer
from tokenloom_model.assembly import assemble
from tokenloom_model.backends.cpu.memory import keep_freed_memory
from tokenloom_model.backends.ops import NUMERICS_VERSION, Ops
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, blocks_for
from tokenloom_model.decoding.bans import Bans
from tokenloom_model.device_errors import fatal_if_the_gpu_fails
from tokenloom_model.draft_model import check_draft, load_draft
from tokenloom_model.engine import Engine
from tokenloom_model.generation_config import SamplingDefaults, read_bans, read_sampling_defaults
from tokenloom_model.loading import is_native, read_config
from tokenloom_model.models.whisper.config import is_whisper, read_whisper_config
from tokenloom_model.opening import default_sizes, open_device_for, open_model
from tokenloom_model.precision import with_precision_of
from tokenloom_model.runners.runnable import Runnable
from tokenloom_model.scheduling.clips import CLIP_BLOCKS
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.warm_up import warm_up
from tokenloom_model.weights.export import mapped_bytes

_log = logging.getLogger(__name__)
# A window is sent again at once, for another temperature or language, or hardly ever. Memory that
# is written for the first time is slow, so after this long a new clip takes an old one's blocks.
_CLIP_SECONDS = 5.0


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
    step_seconds: float  # What a full step took while warming up.
    matchers: Matchers
    sampling_defaults: SamplingDefaults
    bans: Bans


def check(folder: Path, settings: WorkerSettings) -> None:
    """Refuses a model that its small files rule out, so that its weights need not be fetched."""
    settings = with_precision_of(folder, settings)
    if is_native(folder):
        read_config(folder)
    elif is_whisper(folder):
        read_whisper_config(folder)
    else:
        from tokenloom_model.models.transformers.loading import check_fallback

        check_fallback(folder, open_device_for(folder, settings, 1))
    read_bans(folder, read_card(folder))
    _sampling_defaults(folder)
    if settings.draft_model:
        check_draft(folder, Path(settings.draft_model), settings.precision)


@fatal_if_the_gpu_fails()
def load(
    name: str, folder: Path, settings: WorkerSettings, progress: Progress = no_progress
) -> LoadedModel:
    settings = with_precision_of(folder, settings)
    threads = settings.threads or available_cores()
    sampling_defaults = _sampling_defaults(folder)
    if settings.draft_model:
        check_draft(folder, Path(settings.draft_model), settings.precision)
    model, ops = open_model(folder, settings, threads, partial(progress, f"Loading {name}"))
    settings = settings.sized_by(default_sizes(folder, ops))
    step_tokens = settings.sizes().step_tokens
    card = read_card(folder)
    bans = read_bans(folder, card)
    draft = None
    if settings.draft_model:
        draft = load_draft(Path(settings.draft_model), ops, partial(progress, "Loading the draft"))
    keep_freed_memory()

    block_bytes = model.block_bytes
    row_tokens = card.context_length + (CLIP_BLOCKS * BLOCK_SIZE if card.speech else 0)
    available = _memory_for_cache(model, ops, card, step_tokens)
    available -= mapped_bytes(folder, ops)
    if draft and settings.draft_model:
        available -= draft.blocks * draft.block_bytes
        available -= mapped_bytes(Path(settings.draft_model), ops)
    blocks = cache_blocks(settings, block_bytes, row_tokens, max(available, 0))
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
    step_seconds = warm_up(runner, card, blocks, step_tokens)
    progress(f"Warming up {name}", 1, 1)

    unused = unused_blocks(settings, block_bytes, model.weight_bytes)
    if unused and ops.device.type == "cuda" and not settings.prefix_cache_tokens:
        unused = blocks  # A GPU's cache is all claimed at start, so an empty block saves nothing.
    pool = BlockPool(blocks, unused, max_unused=unused if settings.prefix_cache_tokens else None)
    if card.speech and not settings.prefix_cache_tokens and ops.device.type != "cuda":
        pool.reuse_after = _CLIP_SECONDS
    engine = assemble(model, runner, pool, card.context_length, settings, draft)
    parts = (
        model.identity,
        card.tokenizer_hash,
        ops.precision,
        model.family,
        NUMERICS_VERSION,
        *([bans.first, bans.sequences] if bans else []),
    )
    fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    _log.info(
        "Loaded %s on %s: %d threads, a KV cache of %d tokens (up to %d MiB)",
        *(name, model.backend, threads, blocks * BLOCK_SIZE, blocks * block_bytes >> 20),
    )
    grammars = Grammars(lambda: load_tokenizer(folder).to_str(), card.vocab_size, card.end_tokens)
    if not card.speech:
        # Now, since it holds the GIL. If it fails, a request with a format is told why.
        with contextlib.suppress(GrammarError, FatalError, ImportError):
            grammars.index()
    return LoadedModel(
        name,
        card,
        engine,
        fingerprint,
        model.backend,
        ops.precision,
        model.exact,
        settings.prefix_cache,
        step_seconds,
        Matchers(grammars, threads),
        sampling_defaults,
        bans,
    )


def _sampling_defaults(folder: Path) -> SamplingDefaults:
    """Whisper's generation settings are its control tokens, which its card holds."""
    return SamplingDefaults() if is_whisper(folder) else read_sampling_defaults(folder)


def _memory_for_cache(model: Runnable, ops: Ops[Any, Any], card: ModelCard, step: int) -> int:
    """On a GPU, what a runner with a small cache leaves free during a full step."""
    if ops.device.type != "cuda":
        return ops.available_memory()
    from tokenloom_model.backends.cuda.memory import free_at_peak

    def trial() -> Runner:
        blocks = blocks_for(step) + 1 + (CLIP_BLOCKS if card.speech else 0)
        runner = model.new_runner(blocks)
        warm_up(runner, card, blocks, step)
        return runner

    return free_at_peak(ops.device, trial)


def cache_blocks(settings: WorkerSettings, block_bytes: int, context: int, available: int) -> int:
    if settings.kv_cache_tokens:
        blocks = blocks_for(settings.kv_cache_tokens)
        if blocks * block_bytes > available:
            raise FatalError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} takes {blocks * block_bytes >> 20} "
                f"MiB and only {available >> 20} MiB of memory is available"
            )
        return blocks
    sizes = settings.sizes()
    blocks = int(available * sizes.memory_fraction) // block_bytes
    if blocks == 0:
        raise FatalError(f"no memory is left for the KV cache: {available >> 20} MiB is available")
    return min(blocks, sizes.max_sequences * blocks_for(context))


def unused_blocks(settings: WorkerSettings, block_bytes: int, weight_bytes: int) -> int:
    """How many blocks the prefix cache may keep for bulk work while no request uses them.

    Unless a size was asked for, it is in proportion to the model, so that a job on a small model
    does not creep up to half of a large machine's memory.
    """
    if not settings.prefix_cache:
        return 0
    tokens = settings.prefix_cache_tokens or settings.kv_cache_tokens
    return blocks_for(tokens) if tokens else max(weight_bytes * 3 // 4, 64 << 20) // block_bytes
