"""Rows of token ids to and from a left-padded matrix."""

from collections.abc import Sequence

import numpy as np

from tokenloom.v1.tokenizer_pb2 import PaddedIds

_ID = np.dtype("<u4")


def pad_left(rows: Sequence[Sequence[int]]) -> PaddedIds:
    lengths = [len(row) for row in rows]
    width = max(lengths, default=0)
    matrix = np.zeros((len(rows), width), _ID)
    for padded, row in zip(matrix, rows, strict=True):
        padded[width - len(row) :] = row
    return PaddedIds(lengths=lengths, matrix=matrix.tobytes())


def strip_padding(ids: PaddedIds) -> list[list[int]]:
    """Raises ValueError if the matrix and the lengths disagree."""
    width = max(ids.lengths, default=0)
    matrix = np.frombuffer(ids.matrix, _ID).reshape(len(ids.lengths), width)
    return [row[width - length :].tolist() for row, length in zip(matrix, ids.lengths, strict=True)]
