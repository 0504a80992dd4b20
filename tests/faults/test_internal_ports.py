"""With no flag set, the internal ports admit the deployment's own roles and nobody else."""

import contextlib

import grpc
import pytest

from tests.faults.streams import results, start_all, under_way
from tests.support.processes import free_port, health, wait_until
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.runtime import tickets
from tokenloom.runtime.trust import Trust, new_secret
from tokenloom.v1 import tokenizer_pb2, tokenizer_pb2_grpc, worker_pb2, worker_pb2_grpc

GUESSES = [Trust(), Trust("a guess"), Trust(ticket="a guess")]


def joining(port, trust):
    with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
        hello = worker_pb2.AttachRequest(hello={"model": "other", "fingerprint": "f"})
        attach = worker_pb2_grpc.WorkerServiceStub(channel).Attach
        call = attach(
            iter([hello, *[worker_pb2.AttachRequest(step={})] * 9]),
            metadata=trust.metadata,
            timeout=30,
        )
        with contextlib.suppress(grpc.RpcError):
            next(call, None)
            return "OK"
        return call.code().name


def tokenizing(port, trust):
    with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
        listing = tokenizer_pb2_grpc.TokenizerServiceStub(channel).ListTokenizers
        request = tokenizer_pb2.ListTokenizersRequest()
        return listing.future(request, metadata=trust.metadata).code().name


def secret_at(store, port):
    return wait_until(lambda: store.get(f"tokenloom:secrets:127.0.0.1:{port}")).decode()


def on_another_host():
    tickets._vouched_on_this_host = lambda ticket_digest: False


def remote_tokenizer(cluster, *flags, port=None):
    if not port:
        cluster.tokenizer_ports.append(port := free_port())
    flags = ("--port", port, "--model", cluster.model, *flags)
    process = cluster.start("tokenizer", *flags, prepare=on_another_host)
    process.port = port
    return process.wait_for("ready on")


def test_only_those_who_can_read_redis_join_as_workers(bare, undisturbed):
    bare.shared_flags = ("--log-level=debug",)
    bare.redis()
    tokenizer, worker, ports = bare.tokenizer(), bare.worker(), [free_port(), free_port()]
    gateways = [bare.gateway("--worker-port", port) for port in ports]
    for gateway in gateways:
        assert results(start_all(bare.client(gateway))) == undisturbed
    first, second = (Trust(secret_at(bare.store(), port)) for port in ports)
    assert {joining(ports[0], trust) for trust in (*GUESSES, second)} == {"UNAUTHENTICATED"}
    assert joining(ports[0], first) == "OK"
    assert {tokenizing(tokenizer.port, trust) for trust in (*GUESSES, first)} == {"UNAUTHENTICATED"}
    assert health(f"127.0.0.1:{tokenizer.port}") == "SERVING"
    shown = "".join(role.output() for role in (tokenizer, worker, *gateways))
    hidden = [text for each in (first, second) for text in (each.secret, each.metadata[0][1])]
    assert not [text for text in hidden if text in shown]
    assert "differs" not in shown


@pytest.mark.parametrize("queue", ["redis", "embedded"])
def test_no_port_of_serve_or_its_children_admits_a_stranger(deployment, model, queue):
    flags = ["--model", model, "--worker-port", port := free_port(), "--threads=1"]
    if queue == "redis":
        deployment.redis()
        flags += ["--redis-url", deployment.redis_url]
    server = deployment.serve(*flags)
    sockets = [each for child in server.children() for each in child.net_connections("tcp")]
    (tokenizer_port,) = {each.laddr.port for each in sockets if each.status == "LISTEN"}
    for trust in GUESSES:
        assert joining(port, trust) == tokenizing(tokenizer_port, trust) == "UNAUTHENTICATED"
    with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
        pop = worker_pb2_grpc.QueueServiceStub(channel).Pop.future(worker_pb2.PopRequest())
        assert pop.code().name == "UNAUTHENTICATED"


@pytest.mark.parametrize("env", [{}, {"TOKENLOOM_INTERNAL_SECRET": "chosen"}])
def test_a_gateway_restarted_at_its_address_is_joined_again(cluster, undisturbed, env):
    gateway = cluster.gateway("--worker-port", port := free_port())
    cluster.env = env
    cluster.worker(pace=0.01)
    readers = under_way(cluster.client(gateway, retry_timeout=60))
    old = Trust(secret_at(store := cluster.store(), port))
    gateway.kill()
    gateway.wait()
    cluster.gateway("--worker-port", port, port=gateway.port)
    assert results(readers) == undisturbed
    assert joining(port, old) == "UNAUTHENTICATED"
    assert bool(store.keys("tokenloom:secrets:*")) == (not env)  # A chosen one is never stored.


def test_roles_that_start_after_redis_is_emptied_take_the_streams_over(bare, undisturbed):
    bare.redis()
    tokenizer = remote_tokenizer(bare, "--redis-url", bare.redis_url)
    client, worker = bare.client(bare.gateway()), bare.worker(pace=0.05)
    running = under_way(client)
    for process in (worker, tokenizer):
        process.kill()
        process.wait()
    waiting = start_all(client)
    bare.store().flushall()
    remote_tokenizer(bare, "--redis-url", bare.redis_url, port=tokenizer.port)
    bare.worker()
    assert results(running) == results(waiting) == undisturbed


def test_a_tokenizer_worker_on_another_host_knows_the_gateways_of_its_redis(bare):
    server = bare.redis()
    tokenizer = remote_tokenizer(bare, "--redis-url", bare.redis_url)
    client = bare.client(bare.gateway())
    assert {tokenizing(tokenizer.port, trust) for trust in GUESSES} == {"UNAUTHENTICATED"}
    flags = ("--tokenizer", f"127.0.0.1:{tokenizer.port}", "--redis-url", bare.redis_url)
    other = bare.start("gateway", "--port=0", "--redis-prefix=other", *flags)
    other.wait_for("start it with the gateway's --redis-url and --redis-prefix")
    server.kill()
    assert tokenizing(tokenizer.port, GUESSES[-1]) == "UNAUTHENTICATED"
    assert client.tokenize("the", timeout=30)


@pytest.mark.parametrize(("owner", "admitted"), [(1000, True), (1001, False)])
async def test_a_ticket_on_this_host_counts_only_if_the_same_user_vouches(
    monkeypatch, owner, admitted
):
    peer = tickets._PEER.pack(1, owner, owner)
    ticket = new_secret()
    async with tickets.vouching_on_this_host(ticket):
        monkeypatch.setattr(tickets.os, "geteuid", lambda: 1000)
        monkeypatch.setattr(tickets.socket.socket, "getsockopt", lambda *_: peer)
        assert await tickets.Tickets().check(ticket) == admitted
        assert not await tickets.Tickets().check("another")
