"""A gateway that dies or stops, and the client that goes on at the next."""

import asyncio

import grpc
import pytest

from tests.faults.streams import KINDS, LONG, Reader, results, under_way, whole
from tests.support.processes import free_port, health, wait_until
from tokenloom import AsyncClient, TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub
from tokenloom.v1.status_pb2 import GetStatusRequest
from tokenloom.v1.status_pb2_grpc import StatusServiceStub

PACE = 0.015


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_the_client_resumes_on_another_gateway(cluster, undisturbed, fault):
    doomed, spare = cluster.gateway(), cluster.gateway()
    worker = cluster.worker(pace=PACE)
    readers = under_way(cluster.client(doomed, spare))
    getattr(doomed, fault)()
    assert not any(reader.ended for reader in readers.values())
    assert results(readers) == undisturbed
    worker.terminate()
    assert worker.wait() == 0
    assert "stopped with 0 blocks" in worker.output()


def test_a_seed_that_was_drawn_survives_and_so_does_the_only_gateway(cluster):
    gateway = cluster.gateway()
    cluster.worker(pace=PACE)
    client, options = cluster.client(gateway), LONG | {"top_k": 40, "num_sequences": 2}
    reader = Reader(client, "the", **options).under_way()
    gateway.kill()
    gateway.wait()
    cluster.gateway(port=gateway.port)
    assert reader.result() == whole([client.generate("the", seed=reader.deltas[0].seed, **options)])


async def test_the_asyncio_client_resumes_a_list_and_repeats_a_unary_call(cluster):
    doomed, spare = cluster.gateway(), cluster.gateway()
    cluster.worker(pace=0.005)
    prompts, options = ["the", "cat", "日本"], KINDS["sampled"][1]
    async with AsyncClient(f"{doomed.address},{spare.address}") as client:
        unary = asyncio.create_task(client.generate(prompts, **options))
        deltas = []
        async for delta in client.stream(prompts, **options):
            deltas.append(delta)
            if len(deltas) == 9:
                doomed.kill()
        for answer in await unary:
            mine = [delta for delta in deltas if delta.prompt_index == answer.prompt_index]
            assert whole(mine) == whole([answer])
    assert doomed.wait() < 0


def test_a_clients_first_call_waits_for_the_gateway_that_handed_it_over(cluster):
    gateway = cluster.gateway("--drain-timeout=0.1")
    first = Reader(cluster.client(gateway, retry_timeout=60), "the", max_new_tokens=2)
    with grpc.insecure_channel(gateway.address, CHANNEL_OPTIONS) as channel:
        wait_until(lambda: StatusServiceStub(channel).GetStatus(GetStatusRequest()).open_calls)
    gateway.terminate()
    gateway.wait()
    cluster.gateway(port=gateway.port)
    cluster.worker()
    assert first.result()["usage"]


def test_the_client_gives_up_when_no_gateway_comes_back(cluster):
    gateway = cluster.gateway()
    cluster.worker(pace=0.1)
    reader = Reader(cluster.client(gateway, retry_timeout=0.5), "the", **LONG).under_way()
    gateway.kill()
    with pytest.raises(TokenloomError, match="UNAVAILABLE"):
        reader.result()


def test_closing_the_client_ends_its_streams_with_no_retry(cluster):
    cluster.worker(pace=0.1)
    reader = Reader(client := cluster.client(cluster.gateway()), "the", **LONG).under_way()
    client.close()
    with pytest.raises(TokenloomError, match="CANCELLED"):
        reader.result()


def test_a_draining_gateway_tells_its_callers_and_finishes_their_work(cluster, undisturbed):
    probes = f"127.0.0.1:{(port := free_port())}"
    gateway = cluster.gateway("--health-port", port)
    cluster.worker(pace=PACE)
    channel = cluster.enter_context(grpc.insecure_channel(gateway.address, CHANNEL_OPTIONS))

    def one_request_and_no_end():
        yield pb.ExchangeRequest(id="a", generate={"text": "the", **LONG})
        gateway.wait()

    exchange = GenerationServiceStub(channel).Exchange(one_request_and_no_end())
    responses = [next(exchange)]
    readers = under_way(cluster.client(gateway, retry_timeout=0))
    gateway.terminate()
    wait_until(lambda: health(probes) == "NOT_SERVING")
    assert health(probes, "liveness") == "SERVING"
    with pytest.raises(grpc.RpcError, match="this gateway is stopping"):
        responses += exchange
    assert [response.id for response in responses if response.draining] == [""]
    assert responses[-1].delta.usage.generated_tokens == 200
    assert results(readers) == undisturbed
    assert gateway.wait() == 0
    assert "Handing over" not in gateway.output()
    assert cluster.store().keys() == []


def test_at_its_deadline_a_draining_gateway_hands_its_calls_over(cluster, undisturbed):
    leaving, spare = cluster.gateway("--drain-timeout=0.2"), cluster.gateway()
    cluster.worker(pace=PACE)
    client = cluster.client(leaving, spare)
    listed = Reader(client, [KINDS["beams"][0]], **KINDS["beams"][1]).under_way()
    readers = under_way(client)
    leaving.terminate()
    assert results(readers) == undisturbed
    assert listed.result() == undisturbed["beams"]
    assert leaving.wait() == 0
    assert "Handing over 5 calls" in leaving.output()
    assert "Traceback" not in leaving.output()


def test_a_long_list_moves_on_from_a_draining_gateway(cluster):
    leaving, spare = cluster.gateway(), cluster.gateway()
    cluster.worker(pace=0.01)
    prompts, ended = [[n % 400] for n in range(1500)], []
    for delta in cluster.client(leaving, spare).stream(prompts, max_new_tokens=2):
        ended += [delta.prompt_index] * bool(delta.usage)
        if delta.usage and len(ended) == 1:
            leaving.terminate()
    assert sorted(ended) == list(range(1500))
    assert leaving.wait() == 0
    assert "Draining 1 calls" in leaving.output()
