"""From a model folder to a warm engine."""

import contextlib
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from tokenloom.runtime.adapters import check_template
from tokenloom.runtime.checkpoint import ModelCard, read_card, read_card_and_tokenizer
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.grammars import GrammarError, Grammars
from tokenloom.runtime.matching import Matchers
from tokenloom.runtime.model_files import holds_adapter
from tokenloom.runtime.pooling_config import read_pooling
from tokenloom.runtime.progress import Progress, no_progress
from tokenloom.runtime.resources import available_cores
from tokenloom_model.backends.cpu.memory import keep_freed_memory
from tokenloom_model.backends.errors import fatal_if_the_gpu_fails
from tokenloom_model.backends.ops import NUMERICS_VERSION, StepLimits
from tokenloom_model.cache.clip import CLIP_BLOCKS
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, blocks_for
from tokenloom_model.cache_size import cache_blocks, unused_blocks
from tokenloom_model.decoding.rules import Bans
from tokenloom_model.drafting import SmallModel, check_draft, timed_engine
from tokenloom_model.engine import Engine
from tokenloom_model.generation_config import SamplingDefaults, read_bans, read_sampling_defaults
from tokenloom_model.loaded import LoadedModel
from tokenloom_model.loading import (
    check_adaptable,
    check_model,
    default_sizes,
    family_of,
    load_model,
    open_device_for,
)
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.offload.disk import private_folder
from tokenloom_model.offload.offloader import open_offloader
from tokenloom_model.precision import with_precision_of
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.settings import WorkerSettings
from tokenloom_model.warm_up import DamagedWeightsError, warm_up
from tokenloom_model.weights.adapters import Adapter

_log = logging.getLogger(__name__)
# A window is sent again at once, for another temperature or language, or hardly ever. Memory that
# is written for the first time is slow, so after this long a new clip takes an old one's blocks.
_CLIP_SECONDS = 5.0


@dataclass(frozen=True)
class ServedModel:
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
    whole_texts: bool = False  # As in `LoadedModel`.
    adapters: Mapping[str, str] = field(default_factory=dict)  # Each one's fingerprint, by name.
    # What `Row.adapter` is for each of those fingerprints, and under "" for a row that names none.
    adapter_places: Mapping[str, int] = field(default_factory=lambda: {"": 0})


def check(folder: Path, settings: WorkerSettings) -> None:
    """Refuses a model that its small files rule out, so that its weights need not be fetched."""
    settings = with_precision_of(folder, settings)
    check_model(folder, settings)
    if holds_adapter(folder):
        check_adaptable(folder)
    read_bans(folder, read_card(folder))
    _sampling_defaults(folder)
    if settings.draft_model:
        check_draft(folder, Path(settings.draft_model), settings.precision)


@fatal_if_the_gpu_fails()
def load(
    name: str,
    folder: Path,
    settings: WorkerSettings,
    progress: Progress = no_progress,
    adapters: Mapping[str, Path] | None = None,
) -> ServedModel:
    """`adapters` are folders by name. One in the model's own folder is for all its rows."""
    settings = with_precision_of(folder, settings)
    threads = settings.threads or available_cores()
    sampling_defaults = _sampling_defaults(folder)
    if settings.prefix_cache_dir:
        private_folder(settings.prefix_cache_dir)  # So that a mistake shows at once.
    if settings.draft_model:
        check_draft(folder, Path(settings.draft_model), settings.precision)
    opened = _open_adapters(folder, adapters := adapters or {}, settings)
    ops = open_device_for(folder, settings, threads)
    # First, to prolong any head start.
    card, matchers = _card_and_matchers(folder, settings, threads)
    drafts_itself = settings.speculation == "auto" and not settings.draft_model
    predicts = drafts_itself and ops.speculates
    model = load_model(folder, ops, partial(progress, f"Loading {name}"), predicts, opened)
    model = replace(model, layout=replace(model.layout, turn_ends=frozenset(card.end_tokens)))
    bans = read_bans(folder, card)
    settings = settings.sized_by(default_sizes(folder, ops))
    small = None
    if settings.draft_model:
        small = SmallModel(Path(settings.draft_model), ops, partial(progress, "Loading the draft"))
    elif drafts_itself and model.gains_by_a_copy:
        ops.prepare_draft(_room_for_a_copy(model, settings))
    keep_freed_memory()

    limits = StepLimits(*settings.sizes()[:2], card.context_length)
    try:
        pool = _new_pool(model, card, settings, limits, small)
        runner = model.new_runner(pool.size, limits)
        progress(f"Warming up {name}", 0, 1)
        step_seconds = warm_up(model, runner, card, pool.size, limits.tokens)
    except DamagedWeightsError:
        raise FatalError(
            f"{folder} gives logits that are not numbers, so its weights are damaged; "
            "download, copy or save it again"
        ) from None
    if runner.speculates:
        engine = timed_engine(model, runner, pool, limits, settings, small)
    else:
        engine = Engine(
            Scheduler(pool, limits.tokens, limits.sequences, None, model.layout), runner
        )
    progress(f"Warming up {name}", 1, 1)
    base, token_seconds = _fingerprint(model, card, bans), step_seconds / limits.tokens
    adapted = [_hashed((base, digest)) for digest in model.adapters]
    if holds_adapter(folder):
        fingerprint, places = adapted[0], {"": 1}
    else:
        fingerprint, places = base, {each: place for place, each in enumerate(["", *adapted])}
    if not (card.speech or model.whole_texts):
        engine.offloader = open_offloader(
            settings, engine.scheduler, runner, fingerprint, token_seconds
        )

    if (longest := engine.scheduler.longest_sequence(limits.context)) < limits.context:
        _log.warning(
            "The longest sequence that fits the KV cache has %d tokens, short of the context of %d",
            *(longest, limits.context),
        )
    _log.info(
        "Loaded %s on %s, precision %s: %d threads, a KV cache of %d tokens (up to %d MiB)",
        *(name, model.backend, ops.precision, threads, engine.scheduler.tokens_in(pool.size)),
        pool.size * model.block_bytes >> 20,
    )
    return ServedModel(
        name=name,
        card=card,
        engine=engine,
        fingerprint=fingerprint,
        backend=model.backend,
        precision=ops.precision,
        exact=model.exact,
        prefix_cache=settings.prefix_cache and not model.whole_texts,
        step_seconds=step_seconds,
        matchers=matchers,
        sampling_defaults=sampling_defaults,
        bans=bans,
        whole_texts=model.whole_texts,
        adapters=dict(zip(adapters, adapted, strict=False)),
        adapter_places=places,
    )


def _open_adapters(
    folder: Path, adapters: Mapping[str, Path], settings: WorkerSettings
) -> list[Adapter]:
    if adapters or holds_adapter(folder):
        check_adaptable(folder)
    if holds_adapter(folder):
        if adapters:
            raise FatalError(
                f"{folder} is an adapter, and adapters do not stack; give its base as --model, and "
                "each of them as an --adapter"
            )
        return [Adapter(folder)]
    opened = [Adapter(own) for own in adapters.values()]
    for adapter, own in zip(opened, adapters.values(), strict=True):
        adapter.check_base(folder)
        if not settings.chat_template:
            check_template(own, folder)
    return opened


def _sampling_defaults(folder: Path) -> SamplingDefaults:
    """Whisper's generation settings are its control tokens, which its card holds."""
    if family_of(folder) is Whisper or read_pooling(folder):
        return SamplingDefaults()
    return read_sampling_defaults(folder)


def _room_for_a_copy(model: LoadedModel, settings: WorkerSettings) -> float:
    """The cache matters more, so the copy gets no larger a share of what is free."""
    asked = blocks_for(settings.kv_cache_tokens or 0) * model.span_bytes
    free = model.ops.available_memory() - model.mapped_bytes - asked
    return max(free, 0) * min(settings.sizes().memory_fraction, 0.5)


def _new_pool(
    model: LoadedModel,
    card: ModelCard,
    settings: WorkerSettings,
    limits: StepLimits,
    small: SmallModel | None,
) -> BlockPool:
    groups, clip_blocks = len(model.layout.groups), CLIP_BLOCKS if card.speech else 0

    def trial() -> object:
        blocks = (blocks_for(limits.tokens) + 1 + 2 * model.state_spans) * groups + clip_blocks
        warm_up(model, runner := model.new_runner(blocks, limits), card, blocks, limits.tokens)
        return runner, small and small.new_runner(limits, blocks=1)

    reserved = small.reserved_bytes if small else model.ops.unrounded_bytes
    available = model.ops.memory_for_cache(trial) - model.mapped_bytes - reserved
    row_tokens = card.context_length + clip_blocks * BLOCK_SIZE
    blocks = cache_blocks(
        settings, model.span_bytes, row_tokens, max(available, 0), model.state_spans
    )
    if card.speech and blocks < blocks_for(row_tokens):
        raise FatalError(
            f"the KV cache holds {blocks * BLOCK_SIZE} tokens and one window of speech takes "
            f"{row_tokens}; raise --kv-cache-tokens or --memory-fraction"
        )
    unused = groups * unused_blocks(
        settings, model.span_bytes, model.weight_bytes, model.state_spans
    )
    if settings.prefix_cache_tokens:
        return BlockPool(blocks * groups, unused, max_unused=unused)
    if model.ops.device.type != "cpu":
        # A GPU's cache is all claimed at start, so an empty block saves nothing.
        return BlockPool(blocks * groups, None if unused else 0)
    pool = BlockPool(blocks * groups, unused)
    if card.speech:
        pool.reuse_after = _CLIP_SECONDS
    return pool


def _fingerprint(model: LoadedModel, card: ModelCard, bans: Bans) -> str:
    parts = (
        *(model.identity, card.tokenizer_hash, model.ops.precision, model.family, NUMERICS_VERSION),
        *([str(model.ops.cache_type)] if model.ops.cache_type != model.ops.dtype else []),
        *([bans.first, bans.sequences] if bans else []),
    )
    return _hashed(parts)


def _hashed(parts: tuple[object, ...]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _card_and_matchers(
    folder: Path, settings: WorkerSettings, threads: int
) -> tuple[ModelCard, Matchers]:
    card, tokenizer = read_card_and_tokenizer(folder, settings.chat_template)
    definition = tokenizer.to_str()
    del tokenizer  # Indexing then has its memory.
    grammars = Grammars(lambda: definition, card.vocab_size, card.end_tokens)
    if not (card.speech or card.pooling):
        # Now, since it holds the GIL. If it fails, a request with a format is told why.
        with contextlib.suppress(GrammarError, FatalError, ImportError):
            grammars.index()
    return card, Matchers(grammars, threads)
