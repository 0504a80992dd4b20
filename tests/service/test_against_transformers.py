"""Seeded random requests, all at once, against transformers on each prompt alone."""

import pytest
import torch

from tests.support import tiny
from tests.support.forked import ForkedDeployment
from tests.support.oracle import (
    CLOSE,
    END_TOKENS,
    assert_random_requests_agree,
    assert_scored,
    expected_outputs,
    logprobs_after,
)
from tokenloom import AsyncClient

CONTEXT = 64


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    tokenizer = tiny.sentencepiece_tokenizer()
    options = {"eos_token_id": END_TOKENS, "max_position_embeddings": CONTEXT}
    return tiny.save_model(folder, tokenizer=tokenizer, **options)


@pytest.fixture(scope="module")
def address(folder, model, integration):
    with ForkedDeployment() as deployment:  # A cache this small preempts rows.
        deployment.serve(
            "--model", folder, "--threads=1", "--kv-cache-tokens=400", "--step-tokens=37"
        )
        yield deployment.address


@pytest.fixture
async def client(address):
    async with AsyncClient(address) as client:
        yield client


@pytest.mark.parametrize("seed", range(3))
async def test_random_settings(client, model, seed):
    await assert_random_requests_agree(client, model, seed, rounds=15)


async def test_early_stopping_where_it_changes_the_answer(client, model):
    stops = list(range(5, 400, 4))
    shared = {"num_beams": 3, "length_penalty": 2.0, "max_new_tokens": 30, "stop_token_ids": stops}
    answers = {False: [], True: []}
    for early, found in answers.items():
        for prompt in ([token] for token in range(10, 20)):
            settings = shared | {"early_stopping": early}
            found.append((await client.generate(prompt, **settings)).token_ids)
            assert found[-1] == expected_outputs(model, prompt, settings)[0][0]
    assert answers[False] != answers[True]


async def test_prompt_logprobs_are_whole_and_equal_whether_cached_or_not(client, model):
    prompt = list(range(100, 150))
    cold = await client.generate(prompt, prompt_logprobs=2, max_new_tokens=0)
    assert (cold.token_ids, cold.prompt_score.token_ids) == ([], prompt[1:])
    assert_scored(cold.prompt_score, logprobs_after(model, prompt, 1), prompt[1:])
    assert (await client.generate(prompt, max_new_tokens=1)).usage.cached_tokens == 48
    for settings in ({"num_beams": 2}, {"num_sequences": 3}):
        deltas = client.stream(prompt, prompt_logprobs=2, max_new_tokens=9, **settings)
        first, *rest = [delta.prompt_score async for delta in deltas]
        assert (first, any(rest)) == (cold.prompt_score, False)


@pytest.mark.parametrize("stride", [1, 23, CONTEXT - 1])
@pytest.mark.parametrize("context", ["", "the cat sat", "a dog walked over there . " * 20])
async def test_windows_score_each_token_once_with_all_that_its_window_holds(
    client, model, context, stride
):
    texts = ["the mat , and a cat 🙈 " * 12, "", "a"]
    tokenizer = tiny.sentencepiece_tokenizer()
    before = tokenizer.encode(context).ids
    scores = await client.score(texts, context=context, stride=stride)
    for text, score in zip(texts, scores, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        whole, expected = before + ids, []
        for at in range(len(before), len(whole)):
            start = next(s for s in range(0, at, stride) if at < s + CONTEXT)
            window = whole[start : at + 1]
            expected.append(float(logprobs_after(model, window, len(window) - 1)[0, whole[at]]))
        assert (score.token_ids, score.logprobs) == (ids, pytest.approx(expected, **CLOSE))
        assert score.logprob == pytest.approx(sum(expected), rel=1e-4)
        mean = torch.tensor(expected).mean()
        assert score.perplexity == pytest.approx(float((-mean).exp()) if ids else 0, rel=1e-3)
