"""A plan's chunks as one flat batch, and their readings from what the model makes of it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.kernels.ops import CPU, FlatBatch
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Chunk
from tokenloom_model.scheduling.queries import Draw, Query, Reading

_SCORED_ROWS = 96  # The logits of prompt tokens are made this many at a time, to bound memory.
_MOST_BEST = 64

# Takes rows of the flat batch, and gives their float32 logits: [rows, vocab]. It is also told how
# many of each row's largest logits will be read, if no others will.
LogitsOf = Callable[[list[int], list[int] | None], Tensor]


def indices(values: Sequence[int], device: torch.device = CPU) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32)).to(device)


def flatten(chunks: Sequence[Chunk], device: torch.device = CPU) -> FlatBatch:
    tokens: list[int] = []
    positions: list[int] = []
    table = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for chunk, blocks in zip(chunks, table, strict=True):
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        blocks[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
    starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
    return FlatBatch(
        indices(tokens, device),
        indices(positions, device),
        indices(starts, device),
        torch.from_numpy(table).to(device),
    )


class Placed(NamedTuple):
    """A chunk, where it ends in the flat batch, and what is read from it."""

    chunk: Chunk
    end: int
    reading: Reading

    def row_of(self, position: int) -> int:
        return self.end - self.chunk.end + position


def place(chunks: Sequence[Chunk]) -> list[Placed]:
    ends = accumulate(chunk.end - chunk.start for chunk in chunks)
    return [Placed(chunk, end, Reading()) for chunk, end in zip(chunks, ends, strict=True)]


def read_chunks(readout: Readout, chunks: Sequence[Chunk], logits_of: LogitsOf) -> list[Reading]:
    """Answers the chunks' queries and scores their prompts. They lie end to end in the batch."""
    placed = place(chunks)
    _answer_queries(readout, placed, logits_of)
    _score_prompts(readout, placed, logits_of)
    return [each.reading for each in placed]


def _answer_queries(readout: Readout, placed: list[Placed], logits_of: LogitsOf) -> None:
    asked = [(each, each.chunk.query) for each in placed if each.chunk.query]
    if asked:
        queries = [query for _, query in asked]
        logits = logits_of([each.end - 1 for each, _ in asked], _best_needed(queries))
        answers = readout.answer(logits, queries)
        for (each, _), choices in zip(asked, answers, strict=True):
            each.reading.choices = choices


def _best_needed(queries: list[Query]) -> list[int] | None:
    """How many of its largest logits decide each query, or None if any query needs them all."""
    counts = []
    for query in queries:
        if not isinstance(query.pick, Draw) or query.edits or query.alternatives is not None:
            return None
        counts.append(query.pick.top_k if query.pick.temperature else 1)
    return counts if all(0 < count <= _MOST_BEST for count in counts) else None


def _score_prompts(readout: Readout, placed: list[Placed], logits_of: LogitsOf) -> None:
    wanted = [(each, position) for each in placed for position in each.chunk.scored]
    for start in range(0, len(wanted), _SCORED_ROWS):
        part = wanted[start : start + _SCORED_ROWS]
        logprobs = readout.score(
            logits_of([each.row_of(position - 1) for each, position in part], None),
            [each.chunk.sequence.tokens[position] for each, position in part],
            [each.chunk.row.prompt.alternatives for each, _ in part],
        )
        for (each, _), logprob in zip(part, logprobs, strict=True):
            each.reading.scored.append(logprob)
