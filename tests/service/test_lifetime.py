"""The worker here runs one row at a time, so a request gets through only if the last was freed."""

import grpc
import pytest

from tests.support.forked import ForkedDeployment
from tokenloom import Client
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

ENDLESS = pb.GenerateRequest(text="the", max_new_tokens=400_000, ignore_eos=True)
SHORT = pb.GenerateRequest(text="the", max_new_tokens=2, ignore_eos=True)


@pytest.fixture(scope="module")
def address(tiny_model, integration):
    with ForkedDeployment() as deployment:
        deployment.redis()
        flags = ("--threads=1", "--max-sequences=1", "--kv-cache-tokens=450000")
        deployment.serve("--model", tiny_model, "--redis-url", deployment.redis_url, *flags)
        yield deployment.address


async def assert_free(stub):
    assert (await stub.Generate(SHORT, timeout=60)).usage.generated_tokens == 2


async def status_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code()


async def last_message(exchange):
    while not (response := await exchange.read()).done:
        pass
    return response.id, RequestError.from_proto(response.error).code


async def test_a_cancel_frees_the_row_and_a_waiting_request_can_time_out(stub):
    call = stub.GenerateStream(ENDLESS)
    await call.read()
    assert await status_of(stub.Generate(ENDLESS, timeout=0.5)) is grpc.StatusCode.DEADLINE_EXCEEDED
    assert await status_of(stub.Generate(SHORT, timeout=0.5)) is grpc.StatusCode.DEADLINE_EXCEEDED
    call.cancel()
    await assert_free(stub)


async def test_a_deadline_frees_the_rows(stub):
    batch = stub.GenerateBatch(pb.GenerateBatchRequest(requests=[ENDLESS] * 99), timeout=0.5)
    assert await status_of(batch) is grpc.StatusCode.DEADLINE_EXCEEDED
    await assert_free(stub)


async def test_a_closed_connection_frees_the_row(stub, address):
    options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
    with grpc.insecure_channel(address, options=options) as channel:
        call = GenerationServiceStub(channel).GenerateStream(ENDLESS)
        next(call)
    await assert_free(stub)


@pytest.mark.parametrize("prompt", ["the", ["the", "cat"]])
async def test_leaving_the_clients_loop_frees_the_row(stub, address, prompt):
    with Client(address) as client:
        for _ in client.stream(prompt, max_new_tokens=400_000, ignore_eos=True):
            break
        await assert_free(stub)


async def test_requests_on_an_exchange_end_on_their_own(stub):
    exchange = stub.Exchange()
    await exchange.write(pb.ExchangeRequest(id="unknown", cancel={}))
    await exchange.write(pb.ExchangeRequest(id="a", generate=ENDLESS))
    assert (await exchange.read()).id == "a"
    await exchange.write(pb.ExchangeRequest(id="b", generate=ENDLESS, timeout={"nanos": 10**8}))
    assert await last_message(exchange) == ("b", grpc.StatusCode.DEADLINE_EXCEEDED)
    await exchange.write(pb.ExchangeRequest(id="c"))
    assert await last_message(exchange) == ("c", grpc.StatusCode.INVALID_ARGUMENT)
    await exchange.write(pb.ExchangeRequest(id="a", cancel={}))
    assert await last_message(exchange) == ("a", grpc.StatusCode.CANCELLED)
    await exchange.write(pb.ExchangeRequest(id="a", generate=SHORT))  # A closed id is free again.
    await exchange.done_writing()
    assert await last_message(exchange) == ("a", grpc.StatusCode.OK)
    assert await exchange.read() is grpc.aio.EOF


async def test_a_cancel_right_behind_its_request_gives_one_last_message(stub):
    requests = [
        pb.ExchangeRequest(id=str(index), **action)
        for index in range(50)
        for action in ({"generate": ENDLESS}, {"cancel": {}})
    ]
    done = [response.id async for response in stub.Exchange(iter(requests)) if response.done]
    assert sorted(done, key=int) == [str(index) for index in range(50)]
    await assert_free(stub)


async def test_reusing_an_open_id_fails_the_stream_and_frees_its_rows(stub):
    exchange = stub.Exchange(iter([pb.ExchangeRequest(id="a", generate=ENDLESS)] * 2))
    assert await exchange.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "'a' is already open" in await exchange.details()
    await assert_free(stub)


async def test_a_request_larger_than_the_cache_is_refused(stub):
    call = stub.Generate(pb.GenerateRequest(text="the", max_new_tokens=460_000))
    assert await status_of(call) is grpc.StatusCode.INVALID_ARGUMENT
    assert "450000" in await call.details()
