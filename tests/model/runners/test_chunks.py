import pytest
import torch

from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.kernels.reference import ReferenceOps
from tokenloom_model.runners.chunks import read_chunks
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Chunk
from tokenloom_model.scheduling.queries import Draw, Edits, Query
from tokenloom_model.scheduling.rows import Prompt


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (Query(Draw(top_k=500)), [1, 1]),
        (Query(Draw(0.7, top_k=64, top_p=0.9)), [1, 64]),
        (Query(Draw(0.7, top_k=65)), None),
        (Query(Draw(0.7)), None),
        (Query(Draw(), Edits(banned=[3])), None),
        (Query(Draw(), alternatives=0), None),
        (Query(4), None),
    ],
)
def test_the_head_is_told_when_only_the_best_logits_are_read(second, expected):
    row = SingleRow(Prompt([1]), Rules(1))
    chunks = [Chunk(row, row.sequences[0], 0, 1, query) for query in (Query(Draw()), second)]
    told = []

    def logits_of(rows, best):
        told.append(best)
        return torch.zeros(len(rows), 100)

    read_chunks(Readout(ReferenceOps()), chunks, logits_of)
    assert told == [expected]
