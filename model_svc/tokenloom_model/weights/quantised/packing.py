"""Unpacks codes of 1 to 8 bits from 32-bit words, which hold them from the lowest bit up.

It works in NumPy, a piece at a time, so that the temporaries stay in the processor's cache.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_PIECE = 1 << 17  # codes


def words_for(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def row_pieces(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _PIECE // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """[rows, words] to uint8 [rows, count]. A code may straddle two words."""
    stream = words.contiguous().numpy().view(np.uint8)
    if bits == 8:
        return torch.from_numpy(np.ascontiguousarray(stream[:, :count]))
    # A run is the fewest codes that fill whole bytes. It is spread within one integer.
    run = 8 // math.gcd(bits, 8)
    run_bytes, runs = run * bits // 8, math.ceil(count / run)
    if (missing := runs * run_bytes - stream.shape[1]) > 0:
        stream = np.pad(stream, ((0, 0), (0, missing)))
    codes = np.empty((len(stream), runs), f"<u{run}")
    for rows in row_pieces(len(stream), count):
        piece = codes[rows]
        piece[:] = stream[rows, : runs * run_bytes : run_bytes]
        for byte in range(1, run_bytes):
            piece.view(np.uint8)[:, byte::run] = stream[rows, byte : runs * run_bytes : run_bytes]
        half = run
        while half := half // 2:  # The upper half of each stretch of codes moves to its own bytes.
            lower = sum((2 ** (half * bits) - 1) << (8 * at) for at in range(0, run, 2 * half))
            upper = piece << (half * (8 - bits))
            upper &= lower << (8 * half)
            piece &= lower
            piece |= upper
    return torch.from_numpy(np.ascontiguousarray(codes.view(np.uint8)[:, :count]))


def unpack_across(words: Tensor, bits: int, places: Sequence[int]) -> Tensor:
    """[columns, words] to uint8 [rows, columns]. A word's nth code is of its row `places[n]`."""
    turned = words.T.contiguous().numpy()  # Words are transposed far sooner than bytes.
    codes = np.empty((len(turned), len(places), len(words)), np.uint8)
    for rows in row_pieces(len(turned), len(words) * len(places)):
        for nth, place in enumerate(places):
            codes[rows, place] = turned[rows] >> (bits * nth)
        codes[rows] &= 2**bits - 1
    return torch.from_numpy(codes).flatten(0, 1)
