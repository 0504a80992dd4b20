"""The chart's own commands, flags, variables and probes, run with TLS and keys on."""

import json
import re
import ssl
import threading
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trustme

from tests.deploy import queries
from tests.deploy.chart import MONITORED, of_kind
from tests.deploy.node import Node
from tests.support import tiny
from tests.support.processes import wait_until
from tests.support.watching import Scrape
from tokenloom import Client, Tls, TokenloomError

KEY = "a-key"
VALUES = MONITORED | {
    "models": [{"name": "tiny", "source": "/models/old"}],
    "worker": {"args": ["--threads=1"]},
    "modelCache": {"size": "1Gi"},
    "apiKeys": {"keys": [KEY]},
    "hub": {"token": "unused"},
    "tls": {"existingSecret": "public"},
    "internal": {"tlsSecret": "internal"},
}
ROLES = ("redis", "tokenizer", "worker", "gateway")


@pytest.fixture(scope="module")
def node(tmp_path_factory, integration):
    models, authority = tmp_path_factory.mktemp("models"), trustme.CA()
    tiny.save_model(models / "old")
    tiny.save_model(models / "new", tokenizer=tiny.sentencepiece_tokenizer(), seed=1)
    authority.cert_pem.write_to_path(models / "ca")

    def secret(name):
        issued = authority.issue_cert(name)
        pems = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
        return dict(zip(("ca.crt", "tls.crt", "tls.key"), (p.bytes() for p in pems), strict=True))

    secrets = {"public": secret("127.0.0.1"), "internal": secret("tokenloom")}
    with Node({"loom-tokenloom-models": models}, secrets) as node:
        node.ca = models / "ca"
        node.apply(VALUES)
        for role in ROLES:
            node.start(role)
        yield node


def client(node, key=KEY):
    return Client(node.services["loom-tokenloom:50051"], api_key=key, tls=Tls(node.ca))


@contextmanager
def load(node, streams=4):
    """Gives the answers so far by fingerprint. No stream may fail, or differ from its like."""
    answers, ended, deadline = defaultdict(list), threading.Event(), time.monotonic() + 200

    def keep_asking():
        while not ended.is_set() and time.monotonic() < deadline:
            deltas = list(caller.stream("the cat", max_new_tokens=30, ignore_eos=True, timeout=90))
            answers[deltas[0].fingerprint].append(tuple(t for d in deltas for t in d.token_ids))

    with client(node) as caller, ThreadPoolExecutor(streams) as pool:
        askers = [pool.submit(keep_asking) for _ in range(streams)]

        def more():
            """Waits until requests that start after this moment have been answered."""
            enough = sum(map(len, list(answers.values()))) + streams + 1
            wait_until(
                lambda: (
                    [each.result() for each in askers if each.done()]
                    or sum(map(len, list(answers.values()))) >= enough
                )
            )
            return answers

        try:
            more()
            yield more
        finally:
            ended.set()
    for asker in askers:
        asker.result()
    for alike in answers.values():
        assert [len(tokens) for tokens in set(alike)] == [30]


def test_both_public_ports_serve_those_who_have_a_key(node):
    with client(node) as caller:
        answer = caller.generate("the cat", max_new_tokens=4)
    with client(node, None) as stranger, pytest.raises(TokenloomError, match="UNAUTHENTICATED"):
        stranger.generate("the cat")
    request = urllib.request.Request(
        f"https://{node.services['loom-tokenloom:8000']}/v1/completions",
        json.dumps(
            {"model": "tiny", "prompt": "the cat", "max_tokens": 4, "temperature": 0}
        ).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"},
    )
    secure = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=node.ca))
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), secure).open(
        request
    ) as reply:
        assert json.load(reply)["choices"][0]["text"] == answer.text


def test_every_metric_and_label_that_a_query_names_is_in_a_scrape(node):
    with client(node) as caller:
        caller.generate("the cat", max_new_tokens=2)
    (monitor,) = of_kind(node.objects, "ServiceMonitor").values()
    (service,) = [
        each["spec"]
        for each in of_kind(node.objects, "Service").values()
        if monitor["spec"]["selector"]["matchLabels"].items() <= each["metadata"]["labels"].items()
    ]
    assert monitor["spec"]["endpoints"][0]["port"] == service["ports"][0]["name"]
    targets = node.endpoints(service["selector"], service["ports"][0]["targetPort"])
    samples = Scrape(*(f"{host}:{port}" for host, port in targets)).samples
    assert {sample.labels.get("role") for sample in samples} == {None, *ROLES} - {"redis"}

    asked = [f(node.objects) for f in (queries.panels, queries.alerts, queries.scalers)]
    for query in (query for each in asked for query in each):
        named = re.findall(r"((?:tokenloom:|process_)\w+)(?:\{(.*?)\})?", query)
        assert named
        for name, matchers in named:
            wanted = dict(re.findall(r'\b(code|cause|model_name)="(.*?)"', matchers))
            assert any(s.name == name and wanted.items() <= s.labels.items() for s in samples), (
                query
            )


def test_a_rolling_restart_of_every_role_under_load_loses_no_stream(node):
    with load(node) as more:
        for role in ROLES:
            node.roll(role)
            assert len(more()) == 1


@pytest.mark.parametrize(
    ("source", "previous", "order"),
    [("new", "old", ("tokenizer", "worker")), ("old", "new", ("worker", "tokenizer"))],
)
def test_an_upgrade_to_other_weights_and_another_tokenizer_keeps_serving(
    node, source, previous, order
):
    """Whichever role's new pod is ready first."""
    with load(node) as more:
        model = {"name": "tiny", "source": f"/models/{source}", "previous": f"/models/{previous}"}
        node.apply(VALUES | {"models": [model]})
        old_worker = node.pod("worker")
        for role in order:
            node.roll(role) if role == "tokenizer" else node.start(role)
            more()
        node.stop(old_worker)
        assert len(more()) == 2
