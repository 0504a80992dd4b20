"""Runs what is in examples/ as its README says to, and compares it with the client's answers."""

import json
import re
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.processes import environment
from tokenloom import Client

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*command):
    done = subprocess.run(command, capture_output=True, env=environment(), timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def node(address, prompt, **fields):
    script = EXAMPLES / "node/stream.js"
    return run("node", script, "--address", address, "--request", json.dumps(fields), prompt)


def json_messages(text):
    return [json.loads(each) for each in re.findall(r"^\{$.*?^\}$", text, re.MULTILINE | re.DOTALL)]


@pytest.fixture(scope="module")
def client(tiny_service):
    with Client(tiny_service) as client:
        yield client


@pytest.fixture
def breaking_relay(tiny_service):
    """The address of a way to the service that drops each connection after a few messages."""
    host, port = tiny_service.split(":")

    def pass_on(source, target, limit):
        try:
            while limit and (data := source.recv(min(limit, 1 << 16))):
                target.sendall(data)
                limit -= len(data)
            target.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as service:
                upward = threading.Thread(target=pass_on, args=(self.request, service, 1 << 30))
                upward.start()
                pass_on(service, self.request, 800)
                upward.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{relay.server_address[1]}"
        relay.shutdown()


def test_the_python_tour(tiny_service, client):
    status, printed, errors = run(sys.executable, EXAMPLES / "python/tour.py", tiny_service)
    assert (status, errors) == (0, "")
    prompt = "Music has been very soothing"
    score = client.score(" Rome", context="The capital of France is")
    for line in (
        f"Streamed: {client.generate(prompt, max_new_tokens=16).text}\n",
        f"From a list: {client.generate('we are trying to', max_new_tokens=8).text!r}\n",
        "Same with its seed: True\n",
        f"Log-probability of Rome: {score.logprob:.3f}\n",
        "Refused: INVALID_ARGUMENT top_p is 2;",
        f"Beam search: {client.generate(prompt, max_new_tokens=12, num_beams=4).text!r}\n",
    ):
        assert line in printed


def test_the_grpcurl_calls(tiny_service, client):
    status, printed, errors = run(EXAMPLES / "grpcurl/calls.sh", tiny_service)
    assert (status, errors) == (0, "")
    health, models, whole, *rest = json_messages(printed)
    assert health == {"status": "SERVING"}
    assert models["models"][0]["name"] == "tiny"

    def text(responses):
        return "".join(out.get("text", "") for each in responses for out in each["outputs"])

    assert text([whole]) == client.generate("Music has been", max_new_tokens=8).text
    sampled = client.generate("Music has been", max_new_tokens=8, top_p=0.9, seed=1)
    assert text(each for each in rest if "outputs" in each) == sampled.text
    (scored,) = (each["scores"] for each in rest if "scores" in each)
    assert scored[1]["logprob"] == client.score(" Rome", context="The capital of France is").logprob
    second = text(each["delta"] for each in rest if each.get("id") == "two")
    assert second == client.generate("Two days", max_new_tokens=4).text


def test_the_node_client_resumes_a_broken_stream(breaking_relay, tiny_service, client):
    fields = {"max_new_tokens": 250, "ignore_eos": True, "num_sequences": 2, "seed": 7}
    addresses = f"{breaking_relay},{breaking_relay},{tiny_service}"
    status, printed, errors = node(addresses, "the cat", **fields)
    assert (status, printed) == (0, client.generate("the cat", **fields).text + "\n")
    first, second = map(int, re.findall(r"going on after (\d+) tokens", errors))
    assert 0 < first < second < 500


def test_the_node_client_resumes_with_the_seed_that_was_drawn(breaking_relay, tiny_service):
    """The gateway refuses `received` without it."""
    fields = {"max_new_tokens": 250, "ignore_eos": True, "top_p": 0.9}
    status, _, errors = node(f"{breaking_relay},{tiny_service}", "the cat", **fields)
    assert status == 0, errors
    assert re.search(r"going on after [1-9]", errors)


def test_the_node_client_does_not_retry_a_refusal(tiny_service):
    status, printed, errors = node(tiny_service, "the cat", top_p=2)
    assert (status, printed) == (1, "")
    assert errors.startswith("Error: 3 INVALID_ARGUMENT: top_p is 2")
