import pytest
import torch

from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.runners.chunks import ChunkReader
from tokenloom_model.scheduling.plan import Chunk, DraftQuery
from tokenloom_model.scheduling.queries import Edits, Query, SamplingParams
from tokenloom_model.scheduling.rows import Prompt


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (Query(SamplingParams(top_k=500)), [1, 1]),
        (Query(SamplingParams(0.7, top_k=64, top_p=0.9)), [1, 64]),
        (Query(SamplingParams(0.7, top_k=65)), None),
        (Query(SamplingParams(0.7)), None),
        (Query(SamplingParams(), Edits(banned=[3])), None),
        (Query(SamplingParams(), alternatives=0), None),
        (Query(4), None),
    ],
)
def test_the_head_is_told_when_only_the_best_logits_are_read(second, expected):
    chunks = [Chunk([1], 0, 1, [0], query) for query in (Query(SamplingParams()), second)]
    told = []

    def logits_of(rows, best):
        told.append(best)
        return torch.zeros(len(rows), 100)

    ChunkReader(ReferenceOps()).read(chunks, logits_of)
    assert told == [expected]


@pytest.mark.parametrize(("ngram", "expected"), [(0, [1, 1, 1]), (2, None)])
def test_a_draft_needs_all_logits_if_a_later_token_may_be_edited(ngram, expected):
    row = SingleRow(Prompt([1, 2]), Rules(9, no_repeat_ngram_size=ngram))
    chunk = Chunk(
        [1, 2, 1, 2], 1, 4, [0], row.query(row.sequences[0]), drafted=2, may_edit=row.may_edit
    )

    def logits_of(rows, best):
        assert (rows, best) == ([0, 1, 2], expected)
        return torch.tensor([[0.0, 9, 0, 0], [0, 0, 9, 5], [9, 0, 0, 0]])

    reader = ChunkReader(ReferenceOps())
    (reading,) = reader.read([chunk], logits_of)
    queries = [DraftQuery(0, n, row.query(Sequence(chunk.tokens[: 3 + n]))) for n in range(2)]
    answers = [reading.choices, *reader.answer_drafts(queries)]
    assert [choice.token for (choice,) in answers] == ([1, 3, 0] if ngram else [1, 2, 0])
