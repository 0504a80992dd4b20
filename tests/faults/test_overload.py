"""Past any bound comes a refusal with a hint, and nobody else is slowed."""

import threading
from pathlib import Path

import grpc
import pytest

from tests.faults.streams import Reader, whole
from tests.support.cluster import Cluster
from tests.support.processes import wait_until
from tokenloom import TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub
from tokenloom.v1.status_pb2 import GetStatusRequest
from tokenloom.v1.status_pb2_grpc import StatusServiceStub

SERVICE_CONFIG = Path(__file__).parents[2] / "protos/tokenloom/v1/service_config.json"
ENDLESS = {"max_new_tokens": 400_000, "ignore_eos": True}
SHORT = {"max_new_tokens": 2, "ignore_eos": True}
SMALL_WINDOW = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)


@pytest.fixture(scope="module")
def narrow(tiny_model, integration):
    """One row runs and four may wait."""
    with Cluster(tiny_model) as cluster:
        cluster.redis()
        cluster.tokenizer_process = cluster.tokenizer()
        cluster.front = cluster.gateway("--max-backlog=4", "--write-timeout=1")
        cluster.worker("--max-sequences=1", "--kv-cache-tokens=450000")
        cluster.wait_for_workers(1, cluster.front)
        yield cluster


def stub_of(cluster, *options):
    options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), *options)
    channel = cluster.enter_context(grpc.insecure_channel(cluster.front.address, options))
    return GenerationServiceStub(channel)


@pytest.fixture
def release(narrow):
    """Fills the worker and the backlog, until it is called."""
    stub = stub_of(narrow)
    calls = [stub.GenerateStream(pb.GenerateRequest(text="a", **ENDLESS))]
    threading.Thread(target=consume, args=(calls[0], first := threading.Event())).start()
    first.wait()

    def refused():
        calls.append(stub.Generate.future(pb.GenerateRequest(token_ids={"ids": [1]}, **ENDLESS)))
        return any(call.done() for call in calls)

    def release():
        for call in reversed(calls):
            call.cancel()

    wait_until(refused)
    yield release
    release()


def consume(call, first):
    with pytest.raises(grpc.RpcError):  # noqa: PT012
        for _ in call:
            first.set()


def test_a_full_backlog_refuses_at_once_with_a_hint_and_without_tokenizing(narrow, release):
    client = narrow.client(narrow.front, retry_timeout=0)
    narrow.tokenizer_process.suspend()
    try:
        with pytest.raises(TokenloomError, match=r"RESOURCE_EXHAUSTED: .*limit is 4") as caught:
            client.generate("the", timeout=4)
        (listed,) = client.generate(["the"], raise_errors=False, timeout=4)
        (streamed,) = client.stream(["the"], raise_errors=False, timeout=4)
    finally:
        narrow.tokenizer_process.resume()
    assert [e.retry_after for e in (caught.value, listed.error, streamed.error)] == [1.0] * 3


def test_the_client_and_the_service_config_wait_as_hinted_and_get_through(narrow, release):
    client = narrow.client(narrow.front)
    configured = stub_of(narrow, ("grpc.service_config", SERVICE_CONFIG.read_text()))
    foreign = configured.Generate.future(pb.GenerateRequest(text="the", **SHORT))
    readers = [Reader(client, prompt, **SHORT) for prompt in ("the", ["the"])]
    threading.Timer(0.5, release).start()
    expected = whole(client.generate(["the"], **SHORT))
    assert [reader.result() for reader in readers] == [expected] * 2
    assert foreign.result().outputs[0].token_ids == expected["outputs"][0][1]


def test_a_hint_past_the_deadline_is_not_waited_for(narrow, release):
    with pytest.raises(TokenloomError, match="RESOURCE_EXHAUSTED"):
        narrow.client(narrow.front).generate("the", timeout=0.9)


def test_a_streamed_list_far_longer_than_the_backlog_gets_through(narrow):
    deltas = narrow.client(narrow.front).stream([[n] for n in range(60)], **SHORT)
    assert sorted(delta.prompt_index for delta in deltas if delta.usage) == list(range(60))


def test_a_request_that_could_never_fit_the_backlog_gets_no_hint(narrow):
    with pytest.raises(TokenloomError, match=r"RESOURCE_EXHAUSTED: .*5 rows") as caught:
        narrow.client(narrow.front).generate("the", num_sequences=5)
    assert caught.value.retry_after is None


@pytest.mark.parametrize("method", ["GenerateStream", "Exchange"])
def test_a_caller_that_stops_reading_is_cancelled(narrow, method):
    request = pb.GenerateRequest(text="a", logprobs=20, **ENDLESS)
    if method == "Exchange":
        request = iter([pb.ExchangeRequest(id="a", generate=request)])
    next(call := getattr(stub_of(narrow, *SMALL_WINDOW), method)(request))
    assert narrow.client(narrow.front).generate("the", timeout=60, **SHORT).usage
    with pytest.raises(grpc.RpcError, match="read nothing for 1 s"):
        list(call)


def test_a_caller_that_does_not_read_even_the_first_message_is_told_why_it_is_cancelled(narrow):
    request = pb.GenerateRequest(token_ids={"ids": [1] * 1500}, prompt_logprobs=20, **SHORT)
    call = stub_of(narrow, *SMALL_WINDOW).GenerateStream(request, timeout=20)
    call.initial_metadata()
    with grpc.insecure_channel(narrow.front.address, CHANNEL_OPTIONS) as channel:
        wait_until(lambda: not StatusServiceStub(channel).GetStatus(GetStatusRequest()).open_calls)
    with pytest.raises(grpc.RpcError, match="read nothing for 1 s"):
        list(call)
    assert "Traceback" not in narrow.front.output()


def test_a_50_mb_prompt_is_refused_without_being_tokenized(narrow):
    narrow.tokenizer_process.suspend()
    try:
        with pytest.raises(TokenloomError, match=r"INVALID_ARGUMENT: text has 50000000 bytes"):
            narrow.client(narrow.front).generate("a" * 50_000_000, timeout=60)
    finally:
        narrow.tokenizer_process.resume()
