"""What is read from a step's logits: packed for the device, found there, and unpacked.

It gives the same outputs as `Readout`, with a fixed set of launches and no trip to the host.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_model.backends.cuda import edits, sampling
from tokenloom_model.backends.cuda import logits as rowwise
from tokenloom_model.backends.cuda.runner.buffers import Inputs
from tokenloom_model.runners.chunks import place
from tokenloom_model.scheduling.plan import Chunk
from tokenloom_model.scheduling.queries import Choice, ChunkOutput, Logprob, Query, SamplingParams

ENTRY_WORDS: int = rowwise.ENTRY.value
_NO_DRAW = SamplingParams()
T = TypeVar("T")


class Read(NamedTuple):
    """One row of the flat batch, whose logits answer a query or score a token."""

    row: int
    output: ChunkOutput
    query: Query
    target: int = -1  # The token to score.


class Order(NamedTuple, Generic[T]):
    """A read as the kernels take it: numbers, or on the device an array of each. 0 is no work."""

    row: T
    drawn: T
    candidates: T
    reported: T  # How many of its picks get the model's own log-probability.
    alternatives: T
    target: T
    edits: T  # Where they lie among the inputs.
    picks_at: T  # Where its results go among the entries.
    alternatives_at: T


def shapes(rows: int) -> dict[str, tuple[int, ...]]:
    return {"orders": (len(Order._fields), rows), "draws": (rows, sampling.DRAW_WORDS.value)}


def list_reads(chunks: Sequence[Chunk]) -> tuple[list[Read], list[ChunkOutput]]:
    """There is at most one read for each token. The outputs are still empty."""
    placed, reads = place(chunks), []
    for each in placed:
        chunk = each.chunk
        for position in chunk.scored:
            query = Query(0, alternatives=chunk.alternatives)
            target = chunk.tokens[position]
            reads.append(Read(each.row_of(position - 1), each.output, query, target))
        if chunk.query:
            reads.append(Read(each.end - 1, each.output, chunk.query))
    return reads, [each.output for each in placed]


class Packed(NamedTuple):
    orders: list[Order[int]]
    words: int  # How much of the inputs is now in use.
    entries: int


def pack(reads: Sequence[Read], inputs: Inputs, words: int, room: int, vocab_size: int) -> Packed:
    """Takes the leading reads whose edits fit after `words`, and whose results fit in `room`."""
    orders, draws, entries = list[Order[int]](), [], 0
    for row, _, query, target in reads:
        pick = query.pick
        draw, candidates = (
            (pick, 0) if isinstance(pick, SamplingParams) else (None, min(pick, vocab_size))
        )
        picks, alternatives = max(candidates, 1), min(query.alternatives or 0, vocab_size)
        if entries + picks + alternatives > room:
            break
        edits_at = 0
        if query.edits:
            packed = edits.pack_edits(query.edits)
            if words + len(packed) > len(inputs.on_host):
                break
            edits_at, words = words, words + len(packed)
            inputs.on_host[edits_at:words] = packed
        reported = 0 if query.alternatives is None else picks
        work = (int(draw is not None), candidates, reported, alternatives, target, edits_at)
        orders.append(Order(row, *work, entries, entries + picks))
        draws.append(draw or _NO_DRAW)
        entries += picks + alternatives
    inputs.host["orders"][:] = 0
    if orders:
        inputs.host["orders"][:, : len(orders)] = np.array(orders, np.int32).T
        inputs.host["draws"][: len(draws)] = sampling.pack_draws(draws)
    return Packed(orders, words, entries)


def find(logits: Tensor, orders: Order[Tensor], inputs: Inputs, entries: Tensor) -> None:
    own = torch.empty_like(logits)
    rowwise.log_softmax(logits, own, orders.reported)
    rowwise.log_softmax(logits, logits, orders.candidates)
    edits.edit(logits, orders.edits, inputs.on_device)
    sampling.sample(logits, inputs.device["draws"], orders.drawn, orders.picks_at, entries)
    rowwise.top_k(logits, orders.candidates, orders.picks_at, entries)
    rowwise.top_k(own, orders.alternatives, orders.alternatives_at, entries)
    rowwise.look_up(own, orders.reported, orders.target, orders.picks_at, entries)


def unpack(reads: Sequence[Read], packed: Packed, results: NDArray[np.int32]) -> None:
    """Fills in the outputs of the reads that were packed."""
    entries = results[: packed.entries * ENTRY_WORDS].reshape(-1, ENTRY_WORDS)
    tokens = entries[:, 0].tolist()
    values, own = entries.view(np.float32)[:, 1:].T.tolist()
    for read, order in zip(reads, packed.orders, strict=False):
        first, others = order.picks_at, order.alternatives_at
        best = tuple((tokens[at], values[at]) for at in range(others, others + order.alternatives))
        for at in range(first, others):
            logprob = Logprob(own[at], best) if order.reported else None
            if logprob and read.target >= 0:
                read.output.scored.append(logprob)
            elif order.drawn and tokens[at] >= 0:
                read.output.choices.append(Choice(tokens[at], logprob))
            elif order.candidates and math.isfinite(values[at]):
                read.output.choices.append(Choice(tokens[at], logprob, values[at]))
