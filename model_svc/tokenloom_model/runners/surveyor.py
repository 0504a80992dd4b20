"""The language of each stretch of a clip, from the keys and values that are already cached."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from tokenloom_model.backends.ops import FlatBatch, Ops
from tokenloom_model.cache.pool import BLOCK_SIZE, blocks_for
from tokenloom_model.models.whisper.model import Memory, Whisper
from tokenloom_model.runners.chunks import indices
from tokenloom_model.scheduling.clips import CLIP_BLOCKS, CLIP_POSITIONS, POSITION_SAMPLES, Clip
from tokenloom_model.scheduling.probes import Stretch, Survey

_BLOCKS, _HOP_BLOCKS = 12, 6
_LENGTH = _BLOCKS * BLOCK_SIZE


class Surveyor:
    """Each stretch is a sequence of the start token alone, which attends to a few of the blocks."""

    def __init__(self, model: Whisper, ops: Ops[Any, Any], attention: Sequence[Any]):
        self._model, self._ops, self._clip_attention = model, ops, attention
        scratch = ops.new_cache(replace(model.cache_shape, layers=1), CLIP_BLOCKS // _HOP_BLOCKS)
        # No later token reads these keys, so the layers take turns.
        self._attention = [ops.prepare_attention(s, scratch, 0) for s in model.attention_specs]
        self._head_for = cache(model.head_for)

    def stretches(self, clip: Clip, survey: Survey) -> tuple[Stretch, ...]:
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
        memory = Memory(self._clip_attention, slices, _LENGTH)
        hidden, _ = self._model.forward(batch, self._attention, memory)
        logits = self._model.logits_by(self._head_for(survey.languages), hidden)
        return tuple(
            Stretch(
                first * BLOCK_SIZE,
                first * BLOCK_SIZE + _LENGTH,
                dict(zip(survey.languages, map(math.exp, logprobs), strict=True)),
            )
            for first, logprobs in zip(firsts, self._ops.log_softmax(logits).tolist(), strict=True)
        )


def _first_blocks(clip: Clip) -> list[int]:
    """The last stretch ends with the block in which the samples do, or else the last full one."""
    positions = len(clip.samples) / 2 / POSITION_SAMPLES
    if positions < _LENGTH:
        return []
    last = min(blocks_for(math.ceil(positions)), CLIP_POSITIONS // BLOCK_SIZE) - _BLOCKS
    return [*range(0, last, _HOP_BLOCKS), last]
