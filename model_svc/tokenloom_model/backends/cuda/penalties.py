"""Applies rows' `Penalties` to their scores, from their tokens on the device.

A program counts its row's tokens in a table of zeros. It then goes through them again and swaps
each count for zero, so just one occurrence of a token finds the count and applies it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom_model.backends.cuda.launch import kernel, launch
from tokenloom_model.backends.penalties import pack_penalties
from tokenloom_model.scheduling.queries import Penalties

_SPAN = tl.constexpr(1024)
_HEADER = tl.constexpr(7)  # Words.


class Spans(NamedTuple):
    """For each row, where its tokens are."""

    starts: Tensor  # Among the histories, which hold the first `sent` of them.
    sent: Tensor
    lengths: Tensor
    unsent: Tensor  # Among the words: the rest. They are added to the history.


def most_words(vocab_size: int) -> int:
    """The longest that `pack_penalties` can be."""
    return int(_HEADER.value) + 3 * vocab_size


@triton.jit
def _double(at: tl.tensor) -> tl.tensor:
    """From two words, which may lie at any multiple of four bytes."""
    low = tl.load(at).to(tl.uint32, bitcast=True).to(tl.int64)
    return (tl.load(at + 1).to(tl.int64) << 32 | low).to(tl.float64, bitcast=True)


@triton.jit
def _apply(
    row: tl.tensor,
    counts: tl.tensor,
    header: tl.tensor,
    tokens: tl.tensor,
    inside: tl.tensor,
    bias: tl.tensor,  # None: only tokens that were counted change.
) -> None:
    count = tl.atomic_xchg(counts + tokens, tl.zeros_like(tokens), inside, sem="relaxed")
    count = tl.where(inside, count, 0)
    repetition = tl.load(header + 2).to(tl.float32, bitcast=True)
    amount = _double(header + 3) + _double(header + 5) * (count >> 1).to(tl.float64)
    amount = tl.where(count > 1, amount, 0.0)
    if bias is None:
        inside = count > 0
    else:
        amount -= bias
    old = tl.load(row + tokens, inside, 0.0)
    moved = tl.where(old < 0, old * repetition, tl.div_rn(old, repetition))
    new = tl.where(count > 0, moved, old) - amount.to(tl.float32)
    tl.debug_barrier()  # Every thread has read before any writes.
    tl.store(row + tokens, new, inside)


@kernel("offsets", "words", "starts", "sents", "lengths", "unsents")
def _penalise(
    scores: tl.tensor,
    offsets: tl.tensor,
    words: tl.tensor,
    starts: tl.tensor,
    sents: tl.tensor,
    lengths: tl.tensor,
    unsents: tl.tensor,
    histories: tl.tensor,
    tables: tl.tensor,
    size: tl.constexpr,
) -> None:
    read = tl.program_id(0)
    offset = tl.load(offsets + read)
    if offset == 0:
        return
    row, counts = scores + read.to(tl.int64) * size, tables + read.to(tl.int64) * size
    header, history = words + offset, histories + tl.load(starts + read)
    sent, length = tl.load(sents + read), tl.load(lengths + read)
    unsent, biased = words + tl.load(unsents + read) - sent, tl.load(header)

    # Several reads may share a history, so none reads what another may be writing.
    for first in range(0, length, _SPAN):
        at = first + tl.arange(0, _SPAN)
        tokens = tl.load(history + at, at < sent, 0)
        tokens += tl.load(unsent + at, (at >= sent) & (at < length), 0)
        tl.store(history + at, tokens, (at >= sent) & (at < length))
        generated, one = at >= tl.load(header + 1), tl.full((_SPAN,), 1, tl.int32)
        tl.atomic_or(counts + tokens, one, (at < length) & ~generated, sem="relaxed")
        tl.atomic_add(counts + tokens, one + one, (at < length) & generated, sem="relaxed")
    tl.debug_barrier()
    for first in range(0, biased, _SPAN):
        index = first + tl.arange(0, _SPAN)
        inside, index = index < biased, tl.minimum(index, biased - 1)
        bias = _double(header + _HEADER + biased + 2 * index)
        _apply(row, counts, header, tl.load(header + _HEADER + index), inside, bias)
    tl.debug_barrier()
    for first in range(0, length, _SPAN):
        at = first + tl.arange(0, _SPAN)
        tokens = tl.load(history + at, at < sent, 0)
        tokens += tl.load(unsent + at, (at >= sent) & (at < length), 0)
        _apply(row, counts, header, tokens, at < length, None)


def penalise(
    scores: Tensor, offsets: Tensor, words: Tensor, spans: Spans, histories: Tensor, zeros: Tensor
) -> None:
    """Each row's packed penalties lie at its offset in `words`. An offset of 0 means none.

    `zeros` is int32, at least as large as `scores`, and is left as it was.
    """
    arguments = scores, offsets, words, *spans, histories, zeros, scores.shape[1]
    launch(_penalise, (len(scores),), *arguments, warps=8)


def penalise_rows(
    scores: Tensor, penalties: Sequence[Penalties | None], positions: Sequence[int]
) -> None:
    """For a caller that keeps no histories on the device: it sends each whole."""
    words, numbers = bytearray(4), []  # No penalties may lie at 0.
    for own, position in zip(penalties, positions, strict=True):
        offset, tokens = len(words) // 4, own.history[:position] if own and own.history else b""
        words += pack_penalties(own) if own else b""
        # A history lies where its tokens were sent, and the device has all of it.
        numbers.append((offset if own else 0, len(words) // 4, len(tokens), len(tokens), 0))
        words += tokens
    sent = torch.from_numpy(np.frombuffer(words, np.int32)).to(scores.device)
    offsets, *spans = torch.tensor(numbers, dtype=torch.int32).T.contiguous().to(scores.device)
    zeros = torch.zeros_like(scores, dtype=torch.int32)
    penalise(scores, offsets, sent, Spans(*spans), sent, zeros)
