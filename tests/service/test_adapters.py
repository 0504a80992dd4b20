"""Adapters as callers meet them."""

import json

import openai
import pytest

from tests.support import oracle, tiny
from tests.support.adapters import save_adapter
from tests.support.cluster import Cluster
from tests.support.engines import random_prompts
from tests.support.processes import free_port, run
from tokenloom import Client, TokenloomError

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning")]
(PROMPT,) = random_prompts([40], tiny.VOCAB_SIZE)
OPTIONS = {"max_new_tokens": 8, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model = tiny.save_model(base := folder / "base")
    references = {n: save_adapter(folder / n, model, ord(n), base=base) for n in "ab"}
    return folder, references | {"tiny": model}


def flags(folder, names):
    return [f"--adapter={name}={folder / name}" for name in names]


def assert_from(reference, answer):
    table = oracle.logprobs_after(reference, PROMPT + answer.token_ids, len(PROMPT))
    oracle.assert_scored(answer.outputs[0], table, answer.token_ids)


def test_each_is_a_model_with_its_own_answers_fingerprint_and_cache(deployment, tuned):
    (folder, references), port = tuned, free_port()
    deployment.serve(f"--model=tiny={folder / 'base'}", *flags(folder, "ab"), "--http-port", port)
    with Client(deployment.address) as client:
        listed = {model.name: model for model in client.list_models()}
        assert {n: m.base_model for n, m in listed.items()} == {
            "tiny": "",
            "a": "tiny",
            "b": "tiny",
        }
        assert len({model.fingerprint for model in listed.values()}) == 3
        for cached in (False, True):
            for name, reference in references.items():
                assert_from(reference, answer := client.generate(PROMPT, model=name, **OPTIONS))
                assert answer.fingerprint == listed[name].fingerprint
                assert (answer.usage.cached_tokens > 0) == cached
        assert client.generate(PROMPT).fingerprint == listed["tiny"].fingerprint
        assert len({client.score("the cat sat", model=name).logprob for name in listed}) == 3
        with pytest.raises(TokenloomError, match="no worker of a has fingerprint"):
            client.generate(PROMPT, model="a", fingerprint=listed["tiny"].fingerprint)
        with pytest.raises(TokenloomError, match="this gateway has: tiny, a, b"):
            client.generate(PROMPT, model="c")
        assert run("status", "--address", deployment.address).stdout.split()[-2:] == ["a,", "b"]
        expected = client.generate(PROMPT, model="b", max_new_tokens=5).text
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key="-", http_client=http
    ) as api:
        assert {model.id for model in api.models.list()} == set(listed)
        answer = api.completions.create(model="b", prompt=PROMPT, max_tokens=5, temperature=0)
        assert (answer.model, answer.choices[0].text) == ("b", expected)


def test_an_adapters_folder_is_served_as_a_model(deployment, tuned, tmp_path):
    folder, _ = tuned
    done = run(
        "generate",
        "--model",
        folder / "a",
        "--json",
        "the cat",
        env={"HF_ASSETS_CACHE": str(tmp_path)},
    )
    deployment.serve(f"--model={folder / 'base'}", *flags(folder, "a"))
    assert done.returncode == 0, done.stderr
    again = run("generate", "--address", deployment.address, "--model=a", "--json", "the cat")
    own, named = (json.loads(each.stdout) for each in (done, again))
    assert (own["outputs"], own["fingerprint"]) == (named["outputs"], named["fingerprint"])


def test_a_stream_fails_over_only_to_a_worker_with_its_adapter(tuned):
    folder, _ = tuned
    with Cluster(folder / "base") as cluster:
        cluster.redis(), cluster.tokenizer("--adapter-of=a=tiny")
        client = cluster.client(gateway := cluster.gateway(), model="a")
        assert [(each.name, each.workers) for each in client.list_models()] == [
            ("tiny", 0),
            ("a", 0),
        ]
        first = cluster.worker(*flags(folder, "a"), pace=0.02)
        cluster.worker(*flags(folder, "b"))
        options = {"max_new_tokens": 60, "ignore_eos": True, "seed": 1}
        expected = client.generate(PROMPT, **options).token_ids
        tokens = next(stream := client.stream(PROMPT, **options)).token_ids
        first.kill()
        assert len(tokens) < 60
        cluster.worker(*flags(folder, "ba"))  # In another place.
        assert tokens + [token for delta in stream for token in delta.token_ids] == expected
        assert "was lost with 1 rows" in gateway.output()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("tiny={}/a", "has the name of a model"), ("x={}/base", "has no adapter_config.json")],
)
def test_a_mistake_in_the_flag_is_named(tuned, flag, message):
    done = run(
        "serve", "--port=0", f"--model=tiny={tuned[0]}/base", "--adapter", flag.format(tuned[0])
    )
    assert (done.returncode, message in done.stderr) == (1, True)
