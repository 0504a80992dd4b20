import pytest
import torch

from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.runners.chunks import read_chunks
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.plan import Chunk
from tokenloom_model.scheduling.queries import Draw, Edits, Query
from tokenloom_model.scheduling.rows import Prompt
from tokenloom_model.scheduling.sequence import Sequence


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


@pytest.mark.parametrize(("ngram", "expected"), [(0, [1, 1, 1]), (2, None)])
def test_a_draft_needs_all_logits_if_a_later_token_may_be_edited(ngram, expected):
    row = SingleRow(Prompt([1, 2]), Rules(9, no_repeat_ngram_size=ngram))
    chunk = Chunk(row, Sequence([1, 2, 1, 2]), 1, 4, row.query(row.sequences[0]), drafted=2)

    def logits_of(rows, best):
        assert (rows, best) == ([0, 1, 2], expected)
        return torch.tensor([[0.0, 9, 0, 0], [0, 0, 9, 5], [9, 0, 0, 0]])

    (reading,) = read_chunks(Readout(ReferenceOps()), [chunk], logits_of)
    assert [choice.token for choice in reading.choices] == ([1, 3] if ngram else [1, 2, 0])
