"""Embeddings and reranking with real models, over gRPC, HTTP and `tokenloom batch`."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import httpx2
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import encoders
from tests.support.cluster import Cluster
from tests.support.encoders import E5, MINILM, RERANKER
from tests.support.forked import ForkedDeployment
from tests.support.processes import free_port, run, wait_until
from tokenloom import AsyncClient, Client, TokenloomError
from tokenloom.v1.status_pb2 import GetStatusRequest
from tokenloom.v1.status_pb2_grpc import StatusServiceStub

LONG = "The river rose slowly through the night. " * 100
TEXTS = ["Berlin has 3.5 million people.", "", " Naïve café 日本語 🙈\n", "Say [SEP] twice.", LONG]
QUERY = "How many people live in Berlin?"


@pytest.fixture(scope="module")
def service(tiny_model, integration):
    with ForkedDeployment() as deployment:
        models = f"mini={MINILM}", f"e5={E5}", f"ranker={RERANKER}", f"tiny={tiny_model}"
        port = free_port()
        deployment.serve(*(f"--model={m}" for m in models), "--threads=1", "--http-port", port)
        deployment.url = f"http://127.0.0.1:{port}"
        yield deployment


@pytest.fixture(scope="module")
def client(service):
    with Client(service.address) as client:
        yield client


@pytest.fixture(scope="module")
def web(service):
    with httpx2.Client(base_url=service.url, timeout=60, trust_env=False) as web:
        yield web


@pytest.mark.parametrize(("name", "model", "length"), [("mini", MINILM, 256), ("e5", E5, 512)])
def test_vectors_agree_with_sentence_transformers(client, name, model, length):
    reference, found = SentenceTransformer(model), client.embed(TEXTS, model=name, truncate=True)
    assert np.array(found.vectors) == pytest.approx(reference.encode(TEXTS), abs=1e-4)
    assert [each.truncated for each in found] == [False] * 4 + [True]
    assert (found[-1].tokens, found.usage.prompt_tokens) == (length, sum(e.tokens for e in found))
    short = reference.encode("a", prompt="query: ", truncate_dim=9, normalize_embeddings=True)
    ours = client.embed("a", model=name, prompt="query: ", dimensions=9)
    assert ours.vector == pytest.approx(short, abs=1e-4)


def test_scores_agree_with_sentence_transformers(client):
    expected = CrossEncoder(RERANKER).predict([(QUERY, text) for text in TEXTS])
    found = client.rerank(QUERY, TEXTS, truncate=True)
    assert [each.index for each in found] == np.argsort(-expected).tolist()
    assert [each.score for each in found] == pytest.approx(sorted(expected)[::-1], abs=1e-4)
    assert [each.document for each in found if each.truncated] == [LONG]
    assert client.rerank(QUERY, TEXTS, truncate=True, top_n=2) == found[:2]


async def test_a_vector_has_the_same_bits_in_any_batch_and_from_its_ids(service, client):
    alone = client.embed(TEXTS[0], model="mini")
    crowd = [f"number {n} " * (n % 9) for n in range(2500)]  # More than one call holds.
    async with AsyncClient(service.address, model="mini") as other:
        assert (await other.embed([*crowd, TEXTS[0]]))[-1] == alone
    assert client.embed(client.tokenize(TEXTS[0], model="mini"), model="mini") == alone
    assert client.embed([], model="mini") == client.rerank(QUERY, []) == []


def test_models_are_listed_with_their_tasks(client):
    listed = {each.name: (each.task, each.dimensions) for each in client.list_models()}
    assert listed == {
        "mini": ("embed", 384),
        "e5": ("embed", 384),
        "ranker": ("rerank", 0),
        "tiny": ("generate", 0),
    }
    assert client.generate("the cat", max_new_tokens=1).token_ids


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.embed(["a", LONG], model="mini"), r"texts\[1\] has 802 tokens.*256.*truncate"),
        (lambda c: c.rerank(QUERY, [LONG]), r"documents\[0\] has 810 tokens with the query"),
        (lambda c: c.embed([*"a" * 1030, LONG], model="mini"), r"texts\[1030\] has 802"),
        (lambda c: c.embed("a"), "serves several: e5, mini"),
        (lambda c: c.embed("a", model="tiny"), "tiny is a text model, and cannot embed"),
        (lambda c: c.embed("a", model="ranker"), "reranking model, and can only rerank"),
        (lambda c: c.generate("a", model="mini"), "embedding model, and can only embed"),
        (lambda c: c.embed("a", model="mini", dimensions=385), "the model has 384"),
        (lambda c: c.embed("a", model="mini", prompt_name="x"), "the model has: document, query"),
        (lambda c: c.embed([40_000], model="mini"), "40000"),
        (lambda c: c.embed("a", model="mini", fingerprint="0"), "no worker of mini has finger"),
    ],
)
def test_a_refusal_names_its_cause(client, call, message):
    with pytest.raises(TokenloomError, match=message):
        call(client)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.embed(["a", None]), r"texts\[1\] must be text, not NoneType"),
        (lambda c: c.embed([b"Berlin"]), r"texts\[0\] must be text, not bytes"),
        (lambda c: c.score(["a", 2.5]), r"texts\[1\] must be text, not float"),
        (lambda c: c.rerank("a", ["b", None]), r"documents\[1\] must be text"),
        (lambda c: c.rerank(None, ["b"]), "query must be text"),
    ],
)
def test_the_client_names_what_is_not_text(client, call, message):
    with pytest.raises(TypeError, match=message):
        call(client)


def test_arrays_embed_as_lists_do(client):
    for given in (["a", "b c"], [[101, 7, 102]], [101, 7, 102]):
        assert client.embed(np.array(given), model="mini") == client.embed(given, model="mini")


def test_openais_client_gets_the_same_vectors_in_every_form(service, client):
    expected, ids = client.embed(TEXTS[:3], model="mini"), client.tokenize(TEXTS[:3], model="mini")
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="-", http_client=http) as api:

        def vectors(given, **options):
            return [
                e.embedding
                for e in api.embeddings.create(model="mini", input=given, **options).data
            ]

        assert vectors(TEXTS[:3]) == vectors(ids, encoding_format="float") == expected.vectors
        assert vectors(TEXTS[0]) == vectors(ids[0]) == expected.vectors[:1]
        assert vectors("a", dimensions=5) == [client.embed("a", model="mini", dimensions=5).vector]
        answer = api.embeddings.create(model="mini", input=LONG, extra_body={"truncate": True})
        assert (answer.data[0].truncated, answer.usage.total_tokens) == (True, 256)
        with pytest.raises(openai.BadRequestError, match=r"input\[0\] has 802 tokens"):
            vectors(LONG)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking_has_the_shape_that_cohere_and_jina_use(web, client, path):
    body = {"query": QUERY, "documents": [{"text": LONG}, TEXTS[0], "Rain."], "top_n": 2}
    answer = web.post(path, json=body | {"max_tokens_per_doc": 20, "return_documents": True}).json()
    best, document = client.rerank(QUERY, TEXTS[:1])[0], {"text": TEXTS[0]}
    assert answer["results"][0] == {"index": 1, "relevance_score": best.score, "document": document}
    assert (len(answer["results"]), answer["model"]) == (2, "ranker")
    assert answer["system_fingerprint"] == client.rerank(QUERY, ["a"]).fingerprint
    assert "no worker of ranker has" in web.post(path, json=body | {"fingerprint": "0"}).text
    hint = "max_tokens_per_doc" if "v2" in path else "truncate"
    assert f"set {hint}" in web.post(path, json=body).text


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"input": []}, "input is empty"),
        ("embeddings", {"input": ["a", 5]}, "input[1]"),
        ("embeddings", {"input": [[]]}, "input[0] has no tokens"),
        ("embeddings", {"input": "a", "dimensions": 0}, "must be at least 1"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("rerank", {"query": "a", "texts": ["b"], "model": "ranker"}, "documents"),
    ],
)
def test_a_bad_body_is_refused_by_field(web, path, body, message):
    answer = web.post(f"/v1/{path}", json={"model": "mini"} | body)
    assert (answer.status_code, message in answer.json()["error"]["message"]) == (400, True), (
        answer.text
    )


def test_a_batch_job_embeds_a_file_and_goes_on_where_it_stopped(service, client, tmp_path):
    rows = [{"text": TEXTS[0]}, {"text": LONG}, {"text": LONG, "truncate": True}, {"text": "b"}]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = "batch", file, "--column=text", "--output", (out := tmp_path / "out.jsonl")
    command += "--embed", "--address", service.address, "--model=mini"
    assert run(*command).returncode == 3
    first, refused, cut, _ = map(json.loads, (whole := out.read_text()).splitlines())
    assert first["embedding"] == client.embed(TEXTS[0], model="mini").vector
    assert ("truncate" in refused["error"]["message"], cut["truncated"]) == (True, True)
    out.write_text(whole[: len(whole) // 2])
    assert (run(*command).returncode, out.read_text()) == (3, whole)
    assert "dimensions" in run(*command, "--dimensions=8").stderr
    out.write_text(whole[: len(whole) // 2])
    assert "do not belong in one file" in run(*command, "--model=e5", "--allow-model-change").stderr


def test_a_batch_job_reads_openais_requests_for_embeddings(service, client, tmp_path):
    bodies = [{"input": "a", "dimensions": 3, "encoding_format": "float"}, {"input": [[101, 102]]}]
    bodies += [{"input": ["a", "b"]}, {"input": "a", "dimensions": "x"}, {"prompt": "a"}]
    request = {"method": "POST", "url": "/v1/embeddings"}
    lines = (
        request | {"custom_id": f"r{n}", "body": body | {"model": "e5"}}
        for n, body in enumerate(bodies)
    )
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = "batch", file, "--address", service.address, "--output"
    assert run(*command, tmp_path / "out", "--embed").returncode == 3
    short, ids, *refused = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (short["id"], short["embedding"]) == (
        "r0",
        client.embed("a", model="e5", dimensions=3).vector,
    )
    assert ids["embedding"] == client.embed([101, 102], model="e5").vector
    for row, cause in zip(refused, ("a list of 2", "dimensions", "no input"), strict=True):
        assert cause in row["error"]["message"]
    assert "needs --embed" in run(*command, tmp_path / "other", "--max-new-tokens=1").stderr


def test_a_batch_jobs_prompt_and_dimensions_are_its_flags_and_never_its_data(
    service, client, tmp_path
):
    (file := tmp_path / "in.csv").write_text("text,dimensions\nA desk,30\n")
    flags = "--embed", "--prompt=passage: ", "--dimensions=8", "--model=e5", "--column=text"
    done = run("batch", file, "--output", tmp_path / "out", "--address", service.address, *flags)
    assert done.returncode == 0, done.stderr
    expected = client.embed("passage: A desk", model="e5", dimensions=8).vector
    assert json.loads((tmp_path / "out").read_text())["embedding"] == expected


def test_a_call_outlives_its_worker(tmp_path, integration):
    encoders.save_embedder(tmp_path)
    texts = [f"the cat {n} " * 4 for n in range(200)]
    with Cluster(tmp_path) as cluster, ThreadPoolExecutor() as threads:
        cluster.redis(), cluster.tokenizer()
        client = cluster.client(gateway := cluster.gateway())
        first = cluster.worker("--step-tokens=64", pace=0.1)
        call = threads.submit(client.embed, texts)
        with grpc.insecure_channel(gateway.address) as channel:
            status = partial(StatusServiceStub(channel).GetStatus, GetStatusRequest())
            wait_until(
                lambda: call.done() or any(w.load.running for w in status().models[0].workers), 20
            )
        first.kill()
        cluster.worker()
        assert call.result() == client.embed(texts)
        assert "was lost with" in gateway.output()
