"""An architecture with no native model, through the whole service."""

import pytest

from tests.support import oracle, tiny
from tests.support.forked import ForkedDeployment
from tests.support.formats import DIGIT, WORD, check_json, record
from tests.support.processes import free_port
from tests.support.watching import Scrape
from tokenloom import AsyncClient


@pytest.fixture(scope="module")
def metrics_port():
    return free_port()


@pytest.fixture(scope="module")
def served(tmp_path_factory, metrics_port, integration):
    folder = tmp_path_factory.mktemp("gemma")
    model = tiny.save_model(folder, "gemma", head_dim=16, eos_token_id=oracle.END_TOKENS)
    with ForkedDeployment() as deployment:  # A cache this small preempts rows.
        flags = ("--threads=1", "--kv-cache-tokens=400", "--step-tokens=37")
        deployment.serve(f"--model=gemma={folder}", f"--metrics-port={metrics_port}", *flags)
        yield deployment.address, model


async def test_every_way_of_decoding_agrees_with_transformers(served):
    address, model = served
    async with AsyncClient(address) as client:
        await oracle.assert_random_requests_agree(client, model, seed=0, rounds=8)
        deltas = [delta.text async for delta in client.stream("the cat", max_new_tokens=9)]
        assert "".join(deltas) == (await client.generate("the cat", max_new_tokens=9)).text


async def test_preempted_samples_keep_to_a_schema(served, metrics_port):
    def preemptions():
        return Scrape(f"127.0.0.1:{metrics_port}")("num_preemptions_total")

    schema, before = record(a=WORD, b=DIGIT), preemptions()
    async with AsyncClient(served[0]) as client:
        answer = await client.generate(
            "the cat", json_schema=schema, num_sequences=30, seed=0, max_new_tokens=120
        )
    for output in answer.outputs:
        check_json(schema, output.text)
    assert preemptions() > before


async def test_the_back_end_is_reported_as_not_exact(served):
    async with AsyncClient(served[0]) as client:
        (model,) = await client.list_models()
    assert (model.backend, model.exact, model.context_length) == ("transformers", False, 256)
