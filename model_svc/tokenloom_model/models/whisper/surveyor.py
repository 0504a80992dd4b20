"""The language of each stretch of a clip, from the keys and values that are already cached."""

import math
from dataclasses import replace

import torch

from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.cache.clip import CLIP_BLOCKS, CLIP_POSITIONS, POSITION_SAMPLES, Audio
from tokenloom_model.cache.pool import BLOCK_SIZE, blocks_for
from tokenloom_model.layers.attention import shared_cache
from tokenloom_model.models.whisper.model import Whisper
from tokenloom_model.runners.chunks import indices
from tokenloom_model.scheduling.queries import Stretch, Survey

_BLOCKS, _HOP_BLOCKS = 12, 6
_LENGTH = _BLOCKS * BLOCK_SIZE


class Surveyor:
    """Each stretch is a sequence of the start token alone, which attends to a few of the blocks."""

    def __init__(self, model: Whisper, cache: KvCache):
        self._model, self._ops = model, model.ops
        # No later token reads these keys, so the layers take turns.
        own = shared_cache([block.attention for block in model.blocks], CLIP_BLOCKS // _HOP_BLOCKS)
        self._cache = KvCache(own.blocks, cache.layers | own.layers)

    def stretches(self, clip: Audio, survey: Survey) -> tuple[Stretch, ...]:
        if not (firsts := _first_blocks(clip)):
            return ()
        device, count = self._ops.device, len(firsts)
        batch = FlatBatch(
            indices([survey.start_token] * count, device),
            indices([0] * count, device),
            indices(range(count + 1), device),
            torch.arange(count, dtype=torch.int32, device=device)[:, None],
        )
        blocks = [block for first in firsts for block in clip.blocks[first : first + _BLOCKS]]
        slices = replace(batch, block_table=indices(blocks, device).view(count, _BLOCKS))
        hidden, _ = self._model.forward(batch, self._cache, slices, _LENGTH)
        logits = self._model.vocabulary.logits_of(self._model.final_norm(hidden), survey.languages)
        return tuple(
            Stretch(
                first * BLOCK_SIZE,
                first * BLOCK_SIZE + _LENGTH,
                dict(zip(survey.languages, map(math.exp, logprobs), strict=True)),
            )
            for first, logprobs in zip(firsts, self._ops.log_softmax(logits).tolist(), strict=True)
        )


def _first_blocks(clip: Audio) -> list[int]:
    """The last stretch ends with the block in which the samples do, or else the last full one."""
    positions = len(clip.samples) / 2 / POSITION_SAMPLES
    if positions < _LENGTH:
        return []
    last = min(blocks_for(math.ceil(positions)), CLIP_POSITIONS // BLOCK_SIZE) - _BLOCKS
    return [*range(0, last, _HOP_BLOCKS), last]
