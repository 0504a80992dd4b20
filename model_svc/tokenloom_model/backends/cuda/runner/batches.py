"""A step's chunks as a padded flat batch at fixed addresses. It is written a column at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.cuda.cache import copy_blocks
from tokenloom_model.backends.cuda.runner.buffers import Inputs, Words
from tokenloom_model.backends.ops import FlatBatch, KvCache, Ragged, StepLimits, TextModel
from tokenloom_model.cache.clip import CLIP_BLOCKS
from tokenloom_model.cache.pool import BLOCK_SIZE, blocks_for
from tokenloom_model.cache.state import Segment
from tokenloom_model.runners.chunks import clip_groups, place_segments, segment_table, slots_of
from tokenloom_model.scheduling.plan import Chunk, Step


def columns_of(chunks: Sequence[Chunk]) -> Any:
    """A `Chunk` of which each field is a tuple of theirs."""
    return Chunk._make(zip(*chunks, strict=True) if chunks else [()] * len(Chunk._fields))


class Staged(NamedTuple):
    """For each chunk."""

    ends: Words  # Where its tokens end in the batch.
    lengths: Words  # Where they end in its sequence.


class Batches:
    def __init__(self, model: TextModel, device: torch.device, limits: StepLimits):
        self._limits, self._hears, self._adapted = limits, model.hears, model.adapted
        self._state_blocks, groups = model.layout.state_blocks, len(model.layout.groups)
        self._no_segment = segment_table([(0, Segment(0))], self._state_blocks).numpy()
        tokens, sequences = limits.tokens, min(limits.sequences, limits.tokens)
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("token_ids", "positions", "rotary_rows"), (tokens,)),
            **dict.fromkeys(("starts", "table_starts"), (sequences + 1,)),
            "copy_count": (1,),
            "copies": (sequences * groups, 2),
            "segments": (self._most_segments(tokens), self._no_segment.shape[1]),
        }
        if model.adapted:
            shapes["adapters"] = (tokens,)
        if model.hears:
            shapes |= {"slots": (tokens,), "clip_starts": (sequences + 1,)}
            shapes |= {"clip_blocks": (sequences, CLIP_BLOCKS)}
        # The tail is the sequences' blocks, end to end.
        self._inputs = Inputs(shapes, sequences * blocks_for(limits.context) * groups, device)
        self._rows = np.arange(tokens, dtype=np.int32)
        self.send(Step())

    def send(self, step: Step) -> Staged:
        """Whatever follows its tokens is padding."""
        self._inputs.wait()
        host, chunks = self._inputs.host, step.chunks
        columns = columns_of(chunks)
        firsts, lengths = np.array(columns.start, np.int32), np.array(columns.end, np.int32)
        counts = lengths - firsts
        total = _put_starts(host["starts"], counts)
        ends = host["starts"][1 : len(chunks) + 1].copy()

        ids: list[int] = []
        for tokens, start, end in zip(columns.tokens, columns.start, columns.end, strict=True):
            ids += tokens[start:end]
        positions = self._rows[:total] + (lengths - ends).repeat(counts)
        _put_padded(host["token_ids"], ids)
        _put_padded(host["positions"], positions)
        if any(columns.rotary_offset):
            positions += np.array(columns.rotary_offset, np.int32).repeat(counts)
        _put_padded(host["rotary_rows"], positions)
        if self._adapted:
            _put_padded(host["adapters"], np.array(columns.adapter, np.int32).repeat(counts))

        host["copy_count"][0] = len(step.copies)
        if step.copies:
            host["copies"][: len(step.copies)] = step.copies
        if self._state_blocks:
            segments = segment_table(place_segments(chunks), self._state_blocks).numpy()
            _put_padded(host["segments"], segments, self._no_segment)
        if self._hears:
            self._put_clips(chunks)
        _put_starts(host["table_starts"], np.fromiter(map(len, columns.blocks), np.int32))
        self._inputs.upload(self._inputs.put(self._inputs.tail_start, b"".join(columns.blocks)))
        return Staged(ends, lengths)

    def copy_blocks(self, cache: KvCache) -> None:
        """On the device, as the step asks."""
        device = self._inputs.device
        for blocks in (cache.blocks, *cache.beside):
            copy_blocks(blocks, device["copy_count"], device["copies"])

    def batch(self, size: int, drawn: Tensor) -> FlatBatch:
        """On the device. `drawn[n + 1]` is the token that chunk n of the step before drew."""
        device, sequences = self._inputs.device, min(size, self._limits.sequences)
        ids, positions = device["token_ids"][:size], device["positions"][:size]
        ids = torch.where(ids < 0, drawn.index_select(0, ids.neg().clamp_(min=0)), ids)
        clips = slots = None
        if self._hears:
            starts, table = device["clip_starts"][: sequences + 1], device["clip_blocks"]
            clips = FlatBatch(ids, positions, starts, table[:sequences])
            slots = device["slots"][:size]
        return FlatBatch(
            *(ids, positions, device["starts"][: sequences + 1], device["tail"]),
            rotary_rows=device["rotary_rows"][:size],
            segments=device["segments"][: self._most_segments(size)],
            clips=clips,
            slots=slots,
            ragged=Ragged(device["table_starts"], self._limits.context),
            adapters=device["adapters"][:size] if self._adapted else None,
        )

    def _put_clips(self, chunks: Sequence[Chunk]) -> None:
        host, (counts, blocks) = self._inputs.host, clip_groups(chunks)
        _put_starts(host["clip_starts"], np.array(counts, np.int32))
        host["clip_blocks"].reshape(-1)[: len(blocks)] = blocks
        _put_padded(host["slots"], slots_of(chunks), -1)

    def _most_segments(self, tokens: int) -> int:
        """A chunk has one, and another for each end of a block at which it takes a snapshot."""
        most = 2 * min(tokens, self._limits.sequences) + tokens // BLOCK_SIZE
        return most if self._state_blocks else 0


def _put_padded(target: Words, values: Sequence[int] | Words, padding: int | Words = 0) -> None:
    target[: len(values)], target[len(values) :] = values, padding


def _put_starts(target: Words, counts: Words) -> int:
    """Returns their sum, with which it pads."""
    counts.cumsum(out=target[1 : len(counts) + 1])
    target[len(counts) + 1 :] = total = int(target[len(counts)])
    return total
