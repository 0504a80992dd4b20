"""A step's chunks as one flat batch, and their outputs from what the model makes of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.ops import CPU, FlatBatch, Ops
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.cache.state import Segment
from tokenloom_model.cache.table import NO_BLOCK, ints
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Chunk, DraftQuery
from tokenloom_model.scheduling.queries import Choice, ChunkOutput, Logprob, Query, SamplingParams

_SCORED_ROWS = 96  # The logits of prompt tokens are made this many at a time, to bound memory.
_MOST_BEST = 64

# Takes rows of the flat batch, and gives their float32 logits: [rows, vocab]. It is also told how
# many of each row's largest logits will be read, if no others will.
LogitsOf = Callable[[list[int], list[int] | None], Tensor]


def indices(values: Sequence[int], device: torch.device = CPU) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32)).to(device)


def tails(chunks: Sequence[Chunk]) -> list[int]:
    """How many of each chunk's last tokens hold all those whose logits are read."""
    return [
        chunk.end - chunk.start if chunk.scored else bool(chunk.query) + chunk.drafted
        for chunk in chunks
    ]


def flatten(
    chunks: Sequence[Chunk],
    device: torch.device = CPU,
    kept: Sequence[int] | None = None,
    state_blocks: int = 0,
) -> FlatBatch:
    """With `kept`, only that many of each chunk's last tokens are wanted."""
    tokens: list[int] = []
    positions: list[int] = []
    table = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for chunk, blocks in zip(chunks, table, strict=True):
        tokens += chunk.tokens[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        blocks[: len(chunk.blocks)] = chunk.blocks
    starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
    spans = zip(starts[1:], kept or (), strict=False)
    wanted = [row for end, count in spans for row in range(end - count, end)]
    rotary_rows = None
    if any(chunk.rotary_offset for chunk in chunks):
        rows = [
            at + chunk.rotary_offset for chunk in chunks for at in range(chunk.start, chunk.end)
        ]
        rotary_rows = indices(rows, device)
    return FlatBatch(
        indices(tokens, device),
        indices(positions, device),
        indices(starts, device),
        torch.from_numpy(table).to(device),
        None if kept is None else indices(wanted, device),
        rotary_rows,
        segment_table(place_segments(chunks), state_blocks).to(device) if state_blocks else None,
    )


def with_wanted_batch(batch: FlatBatch, kept: Sequence[int]) -> FlatBatch:
    ids, positions = batch.token_ids[batch.wanted], batch.positions[batch.wanted]
    starts = indices([0, *accumulate(kept)], ids.device)
    return replace(batch, wanted_batch=FlatBatch(ids, positions, starts, batch.block_table))


def with_adapters(batch: FlatBatch, chunks: Sequence[Chunk], kept: Sequence[int]) -> FlatBatch:
    each = np.array([chunk.adapter for chunk in chunks], np.int32)
    every, wanted = (
        torch.from_numpy(each.repeat(counts)).to(batch.token_ids.device)
        for counts in ([chunk.end - chunk.start for chunk in chunks], kept)
    )
    return replace(batch, adapters=every, wanted_adapters=wanted)


def with_clips(batch: FlatBatch, chunks: Sequence[Chunk]) -> FlatBatch:
    counts, blocks = clip_groups(chunks)
    device = batch.token_ids.device
    starts = indices([0, *accumulate(counts)], device)
    clips = FlatBatch(
        batch.token_ids, batch.positions, starts, indices(blocks, device).view(len(counts), -1)
    )
    return replace(batch, clips=clips, slots=indices(slots_of(chunks), device))


def clip_groups(chunks: Sequence[Chunk]) -> tuple[list[int], list[int]]:
    """How many tokens attend to each clip in turn, and all those clips' blocks.

    A row's beams become one sequence, so that they read its clip's keys together.
    """
    counts, blocks = [], []
    for clip, group in groupby(chunks, lambda chunk: chunk.audio):
        assert clip
        counts.append(sum(chunk.end - chunk.start for chunk in group))
        blocks += clip.blocks
    return counts, blocks


def slots_of(chunks: Sequence[Chunk]) -> list[int]:
    """As `FlatBatch.slots`."""
    return [slot for c in chunks for slot in slots_in(c.blocks, range(c.start, c.end))]


def slots_in(blocks: Sequence[int], positions: range) -> list[int]:
    return [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]


def place_segments(chunks: Sequence[Chunk]) -> list[tuple[int, Segment]]:
    """A chunk that has none starts from no state and keeps none."""
    placed, row = [], 0
    for chunk in chunks:
        offset = row - chunk.start
        for segment in chunk.states or [Segment(chunk.end)]:
            placed.append((row, segment._replace(end=segment.end + offset)))
            row = segment.end + offset
    return placed


def segment_table(segments: Sequence[tuple[int, Segment]], state_blocks: int) -> Tensor:
    """As `FlatBatch.segments`. Each comes with its first row, and its `end` is a row too."""
    words, none = ints(), ints([NO_BLOCK]) * state_blocks
    for first, (end, *lists) in segments:
        words.extend((first, end))
        for blocks in lists:
            words.extend(blocks or none)
    return torch.from_numpy(np.array(words, np.int32).reshape(-1, 2 + 3 * state_blocks))


class Placed(NamedTuple):
    """A chunk, where it ends in the flat batch, and what is read from it."""

    chunk: Chunk
    end: int
    output: ChunkOutput

    def row_of(self, position: int) -> int:
        return self.end - self.chunk.end + position


def place(chunks: Sequence[Chunk], kept: Sequence[int] | None = None) -> list[Placed]:
    ends = accumulate(kept or (chunk.end - chunk.start for chunk in chunks))
    return [Placed(chunk, end, ChunkOutput()) for chunk, end in zip(chunks, ends, strict=True)]


class ChunkReader:
    """Answers a step's queries and scores its prompts."""

    def __init__(self, ops: Ops[Any, Any]):
        self._readout = Readout(ops)
        self._logits = torch.empty(0)  # Of the last step that had guesses.
        # For each of its chunks: a row of those, and the position that it is for.
        self._first_guess: dict[int, tuple[int, int]] = {}

    def read(
        self, chunks: Sequence[Chunk], logits_of: LogitsOf, kept: Sequence[int] | None = None
    ) -> list[ChunkOutput]:
        """The chunks, or what is `kept` of them, lie end to end in the batch."""
        placed = place(chunks, kept)
        self._answer_queries(placed, logits_of)
        self._score_prompts(placed, logits_of)
        return [each.output for each in placed]

    def answer_drafts(self, queries: list[DraftQuery]) -> list[list[Choice]]:
        rows, positions = (
            [self._first_guess[each.chunk][part] + each.guess for each in queries]
            for part in (0, 1)
        )
        logits = self._logits.index_select(0, indices(rows, self._logits.device))
        return self._readout.answer(logits, [each.query for each in queries], positions)

    def _answer_queries(self, placed: list[Placed], logits_of: LogitsOf) -> None:
        asked = [(at, each, query) for at, each in enumerate(placed) if (query := each.chunk.query)]
        if not asked:
            return
        # The queries' rows come first, and then those of each chunk's guesses.
        rows = [each.end - 1 - each.chunk.drafted for _, each, _ in asked]
        best = [_best_needed(each.chunk, query) for _, each, query in asked]
        self._first_guess = {}
        for index, (at, each, _) in enumerate(asked):
            if drafted := each.chunk.drafted:
                self._first_guess[at] = len(rows), each.chunk.end - drafted + 1
                rows += range(each.end - drafted, each.end)
                best += [best[index]] * drafted
        logits = logits_of(rows, best if all(best) else None)
        if self._first_guess:
            self._logits = logits
        queries = [query for _, _, query in asked]
        positions = [each.chunk.end - each.chunk.drafted for _, each, _ in asked]
        answers = self._readout.answer(logits[: len(asked)], queries, positions)
        for (_, each, _), choices in zip(asked, answers, strict=True):
            each.output.choices = choices

    def _score_prompts(self, placed: list[Placed], logits_of: LogitsOf) -> None:
        wanted = [(each, position) for each in placed for position in each.chunk.scored]
        found: list[Logprob] = []
        for start in range(0, len(wanted), _SCORED_ROWS):
            part = wanted[start : start + _SCORED_ROWS]
            found += self._readout.score(
                logits_of([each.row_of(position - 1) for each, position in part], None),
                [each.chunk.tokens[position] for each, position in part],
                [each.chunk.alternatives for each, _ in part],
            )
        logprobs = iter(found)
        for each in placed if found else ():
            each.output.scored = list(islice(logprobs, len(each.chunk.scored)))


def through(head: Callable[[Tensor, list[int] | None], Tensor], hidden: Tensor) -> LogitsOf:
    return lambda rows, best: head(hidden.index_select(0, indices(rows, hidden.device)), best)


def _best_needed(chunk: Chunk, query: Query) -> int:
    """How many of the largest logits decide each of the chunk's tokens, or 0 if it takes all."""
    if not isinstance(query.pick, SamplingParams) or query.edits or query.alternatives is not None:
        return 0
    if chunk.drafted and chunk.may_edit:
        return 0
    count = query.pick.top_k if query.pick.temperature else 1
    return count if 0 < count <= _MOST_BEST else 0
