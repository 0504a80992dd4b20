"""Rows of token ids to and from a left-padded matrix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.v1.tokenizer_pb2 import PaddedIds

_ID = np.dtype("<u4")
Ids = NDArray[np.uint32]


def pad_left(rows: Sequence[Sequence[int]]) -> PaddedIds:
    lengths = [len(row) for row in rows]
    width = max(lengths, default=0)
    matrix = np.zeros((len(rows), width), _ID)
    for padded, row in zip(matrix, rows, strict=True):
        padded[width - len(row) :] = row
    return PaddedIds(lengths=lengths, matrix=matrix.tobytes())


def unpadded(ids: PaddedIds) -> list[Ids]:
    """Raises ValueError if the matrix and the lengths disagree."""
    width = max(ids.lengths, default=0)
    matrix = np.frombuffer(ids.matrix, _ID).reshape(len(ids.lengths), width)
    return [row[width - length :].copy() for row, length in zip(matrix, ids.lengths, strict=True)]


def strip_padding(ids: PaddedIds) -> list[list[int]]:
    return [row.tolist() for row in unpadded(ids)]
