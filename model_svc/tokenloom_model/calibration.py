"""Runs a model on made-up tokens, so that rounding can learn how large each layer's inputs are."""

import random
from collections.abc import Iterator
from pathlib import Path

from tokenloom.runtime.model_config import TextConfig
from tokenloom_model.cache.layout import CacheLayout
from tokenloom_model.cache.pool import blocks_for
from tokenloom_model.models.base import CausalModel, Model
from tokenloom_model.runners.chunks import flatten
from tokenloom_model.scheduling.plan import Chunk

_TOKENS = 64  # Part of what int4 is: another number would give other weights.
_LEAST_POWER = 8


def round_weights(model: Model, folder: Path) -> None:
    for _ in round_by_turns(model, folder):
        pass


def round_by_turns(model: Model, folder: Path) -> Iterator[None]:
    # The layout is settled first, since it follows the cache's type and rounding changes that.
    return model.ops.round_layers(_sample_run(model, model.layout, folder))


def _sample_run(model: Model, layout: CacheLayout, folder: Path) -> Iterator[None]:
    """Yields after each block. A model of speech is not run."""
    if not isinstance(model, CausalModel):
        return
    config = TextConfig(folder)
    vocab_size, length = config.vocab_size, min(_TOKENS, config.context_length)
    # Low ids are the common tokens, so each power of two gets as many draws, as in Zipf's law.
    draw, top = random.Random(0).random, vocab_size.bit_length()
    powers = [_LEAST_POWER + int(draw() * (top + 1 - _LEAST_POWER)) for _ in range(length)]
    tokens = [int(draw() * min(1 << power, vocab_size)) for power in powers]
    blocks = list(range(blocks_for(length) * len(layout.groups)))
    batch = flatten(
        [Chunk(tokens, 0, length, blocks)], model.ops.device, state_blocks=layout.state_blocks
    )
    for x in model.passes(batch, model.new_cache(len(blocks))):  # noqa: B007 (the last is used)
        yield
    model.logits(x)
