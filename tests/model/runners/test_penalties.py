"""Penalties on each back end, against their definition written out token by token."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from tests.model.backends.test_ops import on_every_backend, opened
from tests.support.interpreter import interpreted
from tokenloom_model.backends.cuda.runner import histories
from tokenloom_model.backends.cuda.runner.buffers import Mirror
from tokenloom_model.backends.cuda.runner.reads import Reader, Reads
from tokenloom_model.backends.ops import CPU, StepLimits
from tokenloom_model.cache.table import ints
from tokenloom_model.runners.readout import Readout
from tokenloom_model.scheduling.queries import Edits, Penalties, Query

VOCABULARY = 12
LOGITS = torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(0))


def defined(logprobs, penalties, position):
    history, prompt_length, repetition, presence, frequency, bias = penalties
    tokens, scores = list(history or ())[:position], logprobs.clone()
    for token in set(tokens):
        score = scores[token]
        scores[token] = score * repetition if score < 0 else score / repetition
    lowered = {t: presence + frequency * n for t, n in Counter(tokens[prompt_length:]).items()}
    for token in {*lowered, *bias}:
        scores[token] -= torch.tensor(lowered.get(token, 0.0) - bias.get(token, 0.0))
    return dict(enumerate(scores.tolist()))


def on_the_gpu():
    def logits_of(rows):
        return LOGITS.repeat(len(rows), 1)

    def answer(queries, positions):
        zeros = np.zeros(len(queries), np.int32)
        return reader.start(
            Reads(queries, zeros, np.array(positions, np.int32), zeros - 1, zeros)
        )()

    reader = Reader(logits_of, VOCABULARY, StepLimits(4, 4, 1200), CPU, False, 100)
    return interpreted(), answer


def on_the_cpu(backend):
    readout = Readout(ops := opened(backend))
    return ops, lambda asked, positions: readout.answer(
        LOGITS.repeat(len(asked), 1), asked, positions
    )


@on_every_backend
def test_they_follow_rows_that_grow_come_and_go(backend, monkeypatch):
    monkeypatch.setattr(histories, "_GROWTH", 3)  # So that regions fill up, and then run out.
    ops, answer = on_the_gpu() if backend == "cuda" else on_the_cpu(backend)
    chance = random.Random(0)
    logprobs = ops.log_softmax(LOGITS)[0]

    def new_query():
        history = ints(chance.choices(range(8), k=chance.choice([1, 4, 1100])))
        amounts = [chance.choice(each) for each in ([1.0, 1.3], [0.0, 0.1], [0.0, -0.7])]
        bias = {token: chance.random() for token in chance.sample(range(12), chance.randrange(4))}
        prompt_length = chance.randint(1, len(history))
        penalties = Penalties(chance.choice([history] * 5 + [None]), prompt_length, *amounts, bias)
        return Query(VOCABULARY, Edits(penalties))

    queries = [new_query() for _ in range(3)]
    for _ in range(25):
        queries[chance.randrange(3)] = new_query()
        for query in queries:
            if history := query.edits.penalties.history:
                history.extend(chance.choices(range(10), k=chance.randint(1, 2)))
        positions = [len(query.edits.penalties.history or [0]) for query in queries]
        asked, positions = [*queries, queries[0]], [*positions, positions[0] - 1]  # As for a draft.
        for query, position, choices in zip(
            asked, positions, answer(asked, positions), strict=True
        ):
            scores = {choice.token: choice.score for choice in choices}
            assert scores == defined(logprobs, query.edits.penalties, position)


@on_every_backend
def test_scores_of_either_sign_or_none_get_the_references_bits(backend):
    chance, size = random.Random(0), 300
    scores = 9 * torch.randn(40, size, generator=torch.Generator().manual_seed(0))
    scores[:, :4] = torch.tensor([0.0, -0.0, -torch.inf, torch.inf])
    penalties = [
        Penalties(
            ints(chance.choices(range(size // 2), k=200)),
            chance.randrange(200),
            *(chance.choice([none, chance.uniform(0.1, 2)]) for none in (1.0, 0.0, 0.0)),
            {token: chance.uniform(-100, 100) for token in chance.sample(range(size), row)},
        )
        if row % 7
        else None
        for row in range(len(scores))
    ]
    positions, ours = chance.choices(range(100, 300), k=len(scores)), scores.clone()
    opened(backend).penalise(ours, penalties, positions)
    for row, own, position, result in zip(scores, penalties, positions, ours, strict=True):
        expected = defined(row, own, position) if own else dict(enumerate(row.tolist()))
        assert dict(enumerate(result.tolist())) == expected


@pytest.mark.triton
def test_a_gpu_is_sent_each_token_once(monkeypatch):
    _, answer = on_the_gpu()
    sent, upload = [], Mirror.upload
    monkeypatch.setattr(Mirror, "upload", lambda *a: sent.append(a[1]) or upload(*a))
    query = Query(1, Edits(Penalties(history := ints([1] * 1000), 5, 1.5)))
    for _ in range(3):
        answer([query], [len(history)])
        history.append(2)
    assert [words - sent[-1] + 1 for words in sent] == [1000, 1, 1]
