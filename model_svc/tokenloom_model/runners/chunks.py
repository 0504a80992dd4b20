"""A plan's chunks as one flat batch, and their readings from what the model makes of it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.ops import CPU, FlatBatch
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


def tails(chunks: Sequence[Chunk]) -> list[int]:
    """How many of each chunk's last tokens hold all those whose logits are read."""
    return [
        chunk.end - chunk.start if chunk.scored else bool(chunk.query) + chunk.drafted
        for chunk in chunks
    ]


def flatten(
    chunks: Sequence[Chunk], device: torch.device = CPU, kept: Sequence[int] | None = None
) -> FlatBatch:
    """With `kept`, only that many of each chunk's last tokens are wanted."""
    tokens: list[int] = []
    positions: list[int] = []
    table = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for chunk, blocks in zip(chunks, table, strict=True):
        tokens += chunk.sequence.tokens[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        blocks[: len(chunk.sequence.blocks)] = chunk.sequence.blocks
    starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
    spans = zip(starts[1:], kept or (), strict=False)
    wanted = [row for end, count in spans for row in range(end - count, end)]
    return FlatBatch(
        indices(tokens, device),
        indices(positions, device),
        indices(starts, device),
        torch.from_numpy(table).to(device),
        None if kept is None else indices(wanted, device),
    )


class Placed(NamedTuple):
    """A chunk, where it ends in the flat batch, and what is read from it."""

    chunk: Chunk
    end: int
    reading: Reading

    def row_of(self, position: int) -> int:
        return self.end - self.chunk.end + position


def place(chunks: Sequence[Chunk], kept: Sequence[int] | None = None) -> list[Placed]:
    ends = accumulate(kept or (chunk.end - chunk.start for chunk in chunks))
    return [Placed(chunk, end, Reading()) for chunk, end in zip(chunks, ends, strict=True)]


def read_chunks(
    readout: Readout,
    chunks: Sequence[Chunk],
    logits_of: LogitsOf,
    kept: Sequence[int] | None = None,
) -> list[Reading]:
    """Answers the chunks' queries and scores their prompts. They, or what is `kept` of them, lie
    end to end in the batch.
    """
    placed = place(chunks, kept)
    _answer_queries(readout, placed, logits_of)
    _score_prompts(readout, placed, logits_of)
    return [each.reading for each in placed]


def _answer_queries(readout: Readout, placed: list[Placed], logits_of: LogitsOf) -> None:
    asked = [(each, each.chunk.query) for each in placed if each.chunk.query]
    if not asked:
        return
    # The queries' rows come first, and then those of each chunk's draft tokens.
    rows = [each.end - 1 - each.chunk.drafted for each, _ in asked]
    best = [_best_needed(each.chunk, query) for each, query in asked]
    drafts = []
    for index, (each, _) in enumerate(asked):
        if drafted := each.chunk.drafted:
            drafts.append((each, len(rows)))
            rows += range(each.end - drafted, each.end)
            best += [best[index]] * drafted
    logits = logits_of(rows, best if all(best) else None)
    answers = readout.answer(logits[: len(asked)], [query for _, query in asked])
    for (each, _), choices in zip(asked, answers, strict=True):
        each.reading.choices = choices
    _check_drafts(readout, drafts, logits)


def _best_needed(chunk: Chunk, query: Query) -> int:
    """How many of the largest logits decide each of the chunk's tokens, or 0 if it takes all."""
    if not isinstance(query.pick, Draw) or query.edits or query.alternatives is not None:
        return 0
    if chunk.drafted and chunk.row.may_edit:
        return 0
    count = query.pick.top_k if query.pick.temperature else 1
    return count if 0 < count <= _MOST_BEST else 0


def _check_drafts(readout: Readout, drafts: list[tuple[Placed, int]], logits: Tensor) -> None:
    """Each draft comes with the first of its rows of `logits`.

    A position is read only once the token before it has held, so a row is asked just what it
    would be asked with no draft, and nothing is spent on sampling after a wrong guess.
    """
    while asked := [
        (each, first, query)
        for each, first in drafts
        if (query := each.chunk.next_query(each.reading.choices))
    ]:
        rows = indices([first + each.reading.accepted for each, first, _ in asked], logits.device)
        answers = readout.answer(logits.index_select(0, rows), [query for _, _, query in asked])
        drafts = []
        for (each, first, _), choices in zip(asked, answers, strict=True):
            if choices:  # If there is none, the next step meets the same failure and reports it.
                each.reading.choices += choices
                each.reading.accepted += 1
                drafts.append((each, first))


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
