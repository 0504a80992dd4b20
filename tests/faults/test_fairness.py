"""Callers share real workers. A flood here never ends, so whoever is answered has passed it."""

import contextlib

import grpc
import pytest

from tests.faults.streams import Reader, whole
from tests.support.cluster import Cluster
from tests.support.processes import wait_until
from tokenloom import TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1.status_pb2 import GetStatusRequest
from tokenloom.v1.status_pb2_grpc import StatusServiceStub

ANN, BOB = "key-of-one-caller", "key-of-another"
ENDLESS = {"max_new_tokens": 20_000, "ignore_eos": True}
SMALL = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": 1, "timeout": 30}
WORKER = ("--max-sequences=4", "--kv-cache-tokens=90000", "--step-tokens=32")
FLOODS = {
    "as many samples as places": ("the cat", {"num_sequences": 4, "seed": 1}),
    "samples that fill the queue too": ("the cat", {"num_sequences": 100, "seed": 1}),
    "beams": ("the cat", {"num_beams": 4}),
    "a list": (["the cat"] * 100, {}),
    "a long prompt": ([5] * 60_000, {}),
}


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory, integration):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"{ANN}\n{BOB}\n")
    with Cluster(tiny_model) as cluster:
        cluster.keys = keys
        cluster.redis()
        cluster.tokenizer()
        cluster.gateways = [cluster.gateway(f"--api-keys={keys}") for _ in range(2)]
        cluster.worker(*WORKER, pace=0.02)
        cluster.wait_for_workers(1, *cluster.gateways, api_key=ANN)
        yield cluster


def loads(gateway):
    with grpc.insecure_channel(gateway.address, CHANNEL_OPTIONS) as channel:
        metadata = [("authorization", f"Bearer {ANN}")]
        status = StatusServiceStub(channel).GetStatus(GetStatusRequest(), metadata=metadata)
    return [worker.load for worker in status.models[0].workers]


@contextlib.contextmanager
def flooding(cluster, flood):
    prompt, options = FLOODS[flood]
    gateway = cluster.gateways[0]
    with cluster.client(gateway, api_key=ANN) as client:
        reader = Reader(client, prompt, **ENDLESS, **options)
        wait_until(lambda: loads(gateway)[0].running)
        yield
        assert not reader.ended
    wait_until(lambda: not any(load.running or load.waiting for load in loads(gateway)))


@pytest.mark.parametrize("flood", FLOODS)
def test_a_small_request_passes_a_flood_at_any_gateway_with_its_answer_unchanged(shared, flood):
    clients = [shared.client(gateway, api_key=BOB) for gateway in shared.gateways]
    if flood != "a long prompt":
        clients.append(shared.client(shared.gateways[0], api_key=ANN))
    expected = whole(clients[0].generate(["a dog"], **SMALL))
    with flooding(shared, flood):
        for client in clients:
            assert whole(client.generate(["a dog"], **SMALL)) == expected


def test_a_key_that_fills_the_backlog_is_refused_and_another_is_answered(shared):
    gateway = shared.gateway(f"--api-keys={shared.keys}", "--max-backlog=40")
    shared.wait_for_workers(1, gateway, api_key=ANN)
    with shared.client(gateway, api_key=ANN, retry_timeout=0) as ann:
        Reader(ann, "the", num_sequences=4, **ENDLESS).under_way()
        Reader(ann, ["the"] * 100, raise_errors=False, **ENDLESS)

        def refused():
            try:
                ann.generate("the", max_new_tokens=1, num_sequences=2, timeout=1)
            except TokenloomError as error:
                if "limit is 40" in str(error):
                    return True
            # That request may have held two places while the list was filling the backlog.
            Reader(ann, ["the"] * 4, raise_errors=False, **ENDLESS)
            return False

        wait_until(refused)
        assert shared.client(gateway, api_key=BOB, retry_timeout=0).generate("a", **SMALL).usage


@pytest.mark.integration
def test_rows_that_wait_on_one_worker_move_to_another_that_joins(tiny_model):
    with Cluster(tiny_model) as cluster:
        cluster.redis()
        cluster.tokenizer()
        cluster.worker(*WORKER, pace=0.02)
        client = cluster.client(gateway := cluster.gateway())
        Reader(client, "the", num_sequences=7, seed=1, **ENDLESS).under_way()

        def counts():
            return [(load.running, load.waiting) for load in loads(gateway)]

        wait_until(lambda: counts() == [(4, 3)])
        cluster.worker(*WORKER, pace=0.02)
        wait_until(lambda: counts() == [(4, 0), (3, 0)])
