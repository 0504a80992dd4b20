"""Runs a model on made-up tokens, so that rounding can learn how large each layer's inputs are."""

import os
import random
from collections.abc import Iterator
from pathlib import Path

from tokenloom.runtime.model_config import TextConfig
from tokenloom_model.cache.pool import blocks_for
from tokenloom_model.models.base import CausalModel, Model
from tokenloom_model.runners.chunks import flatten
from tokenloom_model.scheduling.plan import Chunk


_TOKENS = int(os.environ.get("TOKENS", 256))  # Part of what int4 is: another number would give other weights.
_DRAFT_TOKENS = 48


def round_weights(model: Model, folder: Path) -> None:
    for _ in model.ops.round_layers(_sample_run(model, folder, _TOKENS)):
        pass


def round_drafts(model: Model, folder: Path) -> Iterator[None]:
    return model.ops.round_layers(_sample_run(model, folder, _DRAFT_TOKENS))


def _sample_run(model: Model, folder: Path, length: int) -> Iterator[None]:
    """Yields after each block. A model of speech is not run."""
    if not isinstance(model, CausalModel):
        return
    config = TextConfig(folder)
    vocab_size, length = config.vocab_size, min(length, config.context_length)
    # Low ids are the common tokens, so each power of two gets as many draws, as in Zipf's law.
    draw, top = random.Random(0).random, vocab_size.bit_length()
    low = int(os.environ.get("LOW", 8))
    sizes = (min(1 << low + int(draw() * (top - low + 1)), vocab_size) for _ in range(length))
    tokens = [int(draw() * size) for size in sizes]
    blocks = list(range(blocks_for(length) * len(model.layout.groups)))
    batch, cache = flatten([Chunk(tokens, 0, length, blocks, None)]), model.new_cache(len(blocks))
    x = model.embed(batch)
    for block in model.blocks:
        x = block.finish(x, block.attend(x, batch, cache))
        yield
    model.logits(x)
