"""One gateway of several processes, behind one port."""

import re
import urllib.request

import grpc
import pytest

from tests.faults.streams import LONG, results, start_all
from tests.support.processes import Deployment, alive, free_port, wait_until
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

KEY = [("authorization", "Bearer secret")]


def fetch(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}") as page:
        return page.read().decode()


def by_process(port, series):
    lines = [line for line in fetch(port, "/metrics").splitlines() if re.match(series, line)]
    return {re.search(r'process="(\d+)"', line)[1]: float(line.split()[-1]) for line in lines}


def connect(stack, address):
    """A connection of its own, which any of the processes may get."""
    options = (*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
    return GenerationServiceStub(stack.enter_context(grpc.insecure_channel(address, options)))


def child(parent, command):
    (found,) = [each for each in alive(parent.children()) if command in each.cmdline()]
    return found


def test_a_keys_limit_and_the_metrics_cover_every_process(cluster, tmp_path):
    (keys := tmp_path / "keys").write_text("secret 30\n")
    flags = ("--gateway-processes=2", "--api-keys", keys, "--metrics-port", port := free_port())
    gateway = cluster.gateway(*flags)
    cluster.worker(pace=0.5)
    request = GenerateRequest(text="the", **LONG)

    def stream():
        return (
            next(call := connect(cluster, gateway.address).GenerateStream(request, metadata=KEY))
            and call
        )

    streams = [stream() for _ in range(30)]
    for _ in range(8):
        with pytest.raises(grpc.RpcError, match="has 30 sequences running"):
            stream()
    counts = by_process(port, "tokenloom:open_calls")
    assert (sum(counts.values()), min(counts.values()) > 0) == (len(streams), True)
    assert sum(by_process(port, 'tokenloom:calls_total{code="RESOURCE_EXH').values()) == 8
    assert by_process(port, "process_cpu_seconds_total").keys() == {"0", "1"}

    child(gateway, "gateway-process").kill()  # What it held is free again, and no more.
    gateway.wait_for("Restarted gateway process 1")
    streams += [stream() for _ in range(int(counts["1"]))]
    with pytest.raises(grpc.RpcError, match="has 30 sequences running"):
        stream()


def test_every_process_drains_and_none_outlives_the_first(cluster, undisturbed):
    gateway = cluster.gateway("--gateway-processes=3", "--http-port", http := free_port())
    cluster.worker(pace=0.01)
    assert all(fetch(http, "/health") for _ in range(20))
    readers = [start_all(cluster.client(gateway)) for _ in range(3)]
    for reader in (reader for each in readers for reader in each.values()):
        wait_until(lambda reader=reader: reader.deltas)
    others = gateway.children()
    gateway.terminate()
    assert [results(each) for each in readers] == [undisturbed] * 3
    assert (gateway.wait(), len(others), alive(others)) == (0, 2, [])
    assert "Traceback" not in gateway.output()

    others = (gateway := cluster.gateway("--gateway-processes=2")).children()
    gateway.kill()
    wait_until(lambda: not alive(others))


def test_another_gateway_cannot_join_the_port_by_mistake(cluster):
    first = cluster.gateway("--gateway-processes=2")
    flags = ("--port", first.port, "--tokenizer=127.0.0.1:1", "--redis-url", cluster.redis_url)
    second = cluster.start("gateway", *flags, "--gateway-processes=2")
    assert (second.wait(), "cannot listen" in second.output()) == (1, True)


@pytest.mark.integration
def test_serve_needs_no_redis_and_every_process_rides_out_restarts(model):
    with Deployment() as deployment:
        flags = ("--gateway-processes=2", "--metrics-port", port := free_port())
        server = deployment.serve(f"--model={model}", *flags)
        request = GenerateRequest(text="the cat", max_new_tokens=5)

        def answers():
            stubs = [connect(deployment, deployment.address) for _ in range(24)]
            return {stub.Generate(request, timeout=100).outputs[0].text for stub in stubs}

        expected = answers()
        for role in ("tokenizer", "gateway-process", "worker"):
            restarts = server.output().count("Restarted")
            child(server, role).kill()
            server.wait_until(lambda n=restarts: server.output().count("Restarted") > n)
            assert (len(expected), answers()) == (1, expected)
        assert min(by_process(port, 'tokenloom:requests_total{code="OK"').values()) > 0
        assert "Traceback" not in server.output()
