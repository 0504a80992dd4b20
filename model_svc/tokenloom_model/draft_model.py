"""Checks and loads the model that --draft-model names."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import is_export, read_manifest
from tokenloom.runtime.model_config import TextConfig
from tokenloom.runtime.tokenizer_loading import load_tokenizer
from tokenloom_model.backends.ops import Ops
from tokenloom_model.cache.pool import blocks_for
from tokenloom_model.loading import is_native, load_model, read_config
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.settings import AUTO_PRECISION

_CACHE_TOKENS = 8192  # A draft model pays only while few rows run.
_MEMORY_SHARE = 0.1  # Of what is available, the most that its cache takes.


@dataclass(frozen=True)
class LoadedDraft:
    runner: PagedRunner
    blocks: int
    context: int
    block_bytes: int
    weight_bytes: int


def check_draft(folder: Path, draft: Path, precision: str) -> None:
    """Refuses a pair that their small files rule out."""
    for each, role in ((folder, "the served model"), (draft, "the draft model")):
        if not is_native(each):
            raise FatalError(
                f"--draft-model needs text models of a native architecture, and {role} in {each} "
                "is not one"
            )
    read_config(draft)
    precision = "float32" if precision == AUTO_PRECISION else precision  # Drafts run on the CPU.
    if is_export(draft) and (own := read_manifest(draft).precision) not in ("float32", precision):
        raise FatalError(
            f"--draft-model runs in the worker's precision, {precision}, and the export {draft} "
            f"is in {own}; use the model that it was made from"
        )
    served, drafting = (TextConfig(each).vocab_size for each in (folder, draft))
    if served != drafting:
        problem = f"has {drafting} tokens and the served model has {served}"
    elif load_tokenizer(folder).get_vocab() != load_tokenizer(draft).get_vocab():
        problem = "has other tokens, or gives them other ids"
    else:
        return
    raise FatalError(f"--draft-model needs the served model's vocabulary, and the draft {problem}")


def load_draft(draft: Path, ops: Ops[Any, Any], on_read: Callable[[int, int], None]) -> LoadedDraft:
    if ops.device.type != "cpu" or not ops.exact:
        raise FatalError(f"--draft-model needs the native CPU kernels, not the {ops.name} back end")
    model, _, weight_bytes = load_model(draft, ops, on_read)
    block_bytes = ops.block_bytes(model.cache_shape)
    affordable = int(ops.available_memory() * _MEMORY_SHARE) // block_bytes
    blocks = max(1, min(blocks_for(_CACHE_TOKENS), affordable))
    context = TextConfig(draft).context_length
    return LoadedDraft(PagedRunner(model, ops, blocks), blocks, context, block_bytes, weight_bytes)
