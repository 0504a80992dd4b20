"""GPT-2 through the whole service gives the same answers however its worker drafts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.formats import PERSON
from tests.support.processes import DISTILGPT2, GPT2, free_port, run, wait_until
from tests.support.watching import Scrape

pytestmark = pytest.mark.integration
LIST = "one, two, three, four, five, six, one, two, three, four, five, six, one,"
REQUESTS = [
    (LIST, {"logprobs": 2}),
    (LIST, {"stop": ["ive, s"], "logprobs": 0}),
    (LIST, {"stop_token_ids": [2237], "min_new_tokens": 12}),  # " six"
    (LIST, {"regex": "( [a-z]+,){7}"}),
    ("The capital of France is", {"repetition_penalty": 1.1}),
    ("Once upon a time", {"temperature": 0.8, "top_k": 40, "seed": 7}),
    ("Once upon a time", {"temperature": 1.0, "top_p": 0.9, "seed": 7, "logprobs": 0}),
    ("A person, in JSON: ", {"json_schema": PERSON, "max_new_tokens": 60}),
]


def ask(client, prompt, settings):
    result = client.generate(prompt, **{"max_new_tokens": 24} | settings)
    return result.outputs, result.usage.generated_tokens, result.fingerprint


def answers(cluster, client, *flags):
    """Each request's answer alone, and the worker's counts of drafted and accepted tokens."""
    port = free_port()
    worker = cluster.worker("--metrics-port", port, *flags, model=f"tiny={GPT2}")
    wait_until(lambda: client.list_models()[0].workers == 1)
    alone = [ask(client, *request) for request in REQUESTS]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda request: ask(client, *request), REQUESTS[:3])) == alone[:3]
    scrape = Scrape(f"127.0.0.1:{port}")
    worker.terminate()
    wait_until(lambda: client.list_models()[0].workers == 0)
    return alone, *(scrape(f"spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted"))


def test_answers_are_the_same_on_or_off():
    with Cluster(GPT2) as cluster:
        cluster.redis()
        cluster.tokenizer()
        client = cluster.client(cluster.gateway())
        plain, *counts = answers(cluster, client, "--speculation=off")
        assert counts == [0, 0]
        for flags in ((), ("--draft-model", DISTILGPT2)):
            got, drafted, accepted = answers(cluster, client, *flags)
            assert got == plain
            assert 0 < accepted <= drafted


def test_an_embedded_command_passes_on_its_draft_model(tiny_model, tmp_path):
    tiny.save_model(tmp_path, vocab_size=500)
    done = run("generate", "the cat", "--model", tiny_model, "--draft-model", tmp_path)
    assert done.returncode == 1
    assert "has 500 tokens and the served model has 403" in done.stderr
