"""TLS, API keys and the internal secret, on real processes."""

import grpc
import pytest
import trustme

from tests.faults.streams import LONG, Reader, results, start_all
from tests.support.cluster import Cluster
from tests.support.processes import free_port, health, run
from tokenloom import AsyncClient, Tls, TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import tokenizer_pb2, tokenizer_pb2_grpc, worker_pb2, worker_pb2_grpc

SECRET = "an internal sécret"
ANN, BOB = "key-of-one-caller", "key-of-another"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Tls for a server, a client and a role, all of one CA, and for a stranger of another."""
    folder, ours, made = tmp_path_factory.mktemp("pem"), trustme.CA(), {}
    ours.cert_pem.write_to_path(folder / "ca")
    names = {"server": "127.0.0.1", "client": "client", "role": "role", "stranger": "role"}
    for who, name in names.items():
        issued = (trustme.CA() if who == "stranger" else ours).issue_cert(name)
        issued.cert_chain_pems[0].write_to_path(folder / f"{who}.crt")
        issued.private_key_pem.write_to_path(folder / f"{who}.key")
        made[who] = Tls(folder / "ca", folder / f"{who}.crt", folder / f"{who}.key")
    return made


def internal(tls):
    files = {"ca": tls.ca, "cert": tls.cert, "key": tls.key, "name": "role"}
    return [f"--internal-tls-{flag}={value}" for flag, value in files.items()]


@pytest.fixture(scope="module")
def guarded(model, pem, tmp_path_factory, integration):
    """Every guard at once."""
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(f"{ANN} 2\n{BOB}\n")
    server, shared = pem["server"], ("--log-level=debug", *internal(pem["role"]))
    with Cluster(model, *shared, env={"TOKENLOOM_INTERNAL_SECRET": SECRET}) as cluster:
        cluster.redis(
            *("--requirepass", "hunter2", "--tls-port", port := free_port()),
            *("--tls-cert-file", server.cert, "--tls-key-file", server.key),
            *("--tls-auth-clients", "no"),
        )
        cluster.redis_url = f"rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs={server.ca}"
        cluster.health_port, cluster.worker_port = free_port(), free_port()
        cluster.roles = [cluster.tokenizer(), cluster.worker(pace=0.002)]
        cluster.front = cluster.gateway(
            *("--tls-cert", server.cert, "--tls-key", server.key, "--tls-client-ca", server.ca),
            *("--api-keys", keys, "--health-port", cluster.health_port),
            *("--worker-port", cluster.worker_port),
        )
        cluster.roles.append(cluster.front)
        yield cluster


@pytest.fixture
def client_of(guarded, pem):
    return lambda key, **more: guarded.client(guarded.front, api_key=key, tls=pem["client"], **more)


def test_answers_pass_every_guard_and_logs_hold_no_text_or_secret(guarded, client_of, undisturbed):
    assert results(start_all(client_of(BOB))) == undisturbed
    text = client_of(BOB).generate("a private matter", max_new_tokens=30, ignore_eos=True).text
    with pytest.raises(TokenloomError, match="UNAUTHENTICATED"):
        client_of("a-mistyped-key").generate("a private matter")
    assert health(f"127.0.0.1:{guarded.health_port}") == "SERVING"
    logs = "".join(role.output() for role in guarded.roles)
    assert "joined" in logs
    assert not [w for w in ("private", text, "mistyped", BOB, SECRET, "hunter2") if w in logs]


@pytest.mark.parametrize("who", ["plaintext", "no certificate", "stranger", "public CAs"])
def test_the_public_port_wants_a_certificate_of_its_ca(guarded, pem, who):
    choices = pem | {
        "plaintext": False,
        "no certificate": Tls(pem["client"].ca),
        "public CAs": True,
    }
    with pytest.raises(TokenloomError, match="UNAVAILABLE"):
        guarded.client(guarded.front, api_key=BOB, tls=choices[who]).list_models()


@pytest.mark.parametrize(("key", "words"), [(None, "needs an API key"), ("x", "does not know")])
def test_every_call_wants_a_key(client_of, key, words):
    client = client_of(key)
    calls = [client.list_models, lambda: client.detokenize([1]), lambda: client.generate(["a"])]
    calls += [lambda m=m: m("a") for m in (client.generate, client.score, client.tokenize)]
    calls += [lambda p=p: list(client.stream(p)) for p in ("a", ["a"])]
    for call in calls:
        with pytest.raises(TokenloomError, match=f"UNAUTHENTICATED: .*{words}"):
            call()


async def test_a_refusal_that_meets_requests_in_flight_keeps_its_cause(guarded, pem):
    async with AsyncClient(guarded.front.address, tls=pem["client"], retry_timeout=0) as client:
        for _ in range(20):
            with pytest.raises(TokenloomError, match="UNAUTHENTICATED"):
                await anext(client.stream(["a" * 2000] * 200))


def test_a_key_at_its_limit_is_refused_and_other_keys_are_not(guarded, client_of):
    ann = client_of(ANN, retry_timeout=0)
    holding = Reader(ann, "the", num_sequences=2, **LONG).under_way()
    guarded.roles[1].suspend()
    try:
        for call in (ann.generate, ann.score, ann.tokenize):
            with pytest.raises(TokenloomError, match=r"RESOURCE_EXHAUSTED: .*its limit is 2"):
                call("the")
        assert client_of(BOB, retry_timeout=0).tokenize("the")
    finally:
        guarded.roles[1].resume()
    assert holding.result()
    assert len(ann.generate(["the"] * 9, max_new_tokens=1)) == len(ann.score(["the"] * 9)) == 9


def test_the_prefix_cache_is_not_shared_between_keys(client_of):
    prompt = list(range(100, 150))
    answers = [client_of(key).generate(prompt, max_new_tokens=1) for key in (ANN, ANN, BOB, BOB)]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 48, 0, 48]


@pytest.mark.parametrize(
    ("who", "code"), [("role", "UNAUTHENTICATED"), ("stranger", "UNAVAILABLE")]
)
def test_nobody_else_can_pose_as_a_worker_or_use_the_tokenizer(guarded, pem, who, code):
    def channel(port):
        options = (*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", "role"))
        opened = grpc.secure_channel(f"127.0.0.1:{port}", pem[who].channel_credentials(), options)
        return guarded.enter_context(opened)

    hello = worker_pb2.AttachRequest(hello={"model": "tiny", "fingerprint": "f"})
    attach = worker_pb2_grpc.WorkerServiceStub(channel(guarded.worker_port)).Attach
    listing = tokenizer_pb2_grpc.TokenizerServiceStub(channel(guarded.roles[0].port)).ListTokenizers
    for metadata in ((), (("tokenloom-secret", "a guess"),)):
        assert attach(iter([hello]), metadata=metadata).code().name == code
        assert (
            listing.future(tokenizer_pb2.ListTokenizersRequest(), metadata=metadata).code().name
            == code
        )


def test_a_worker_with_the_wrong_secret_says_so_and_takes_no_work(guarded, client_of):
    with guarded.worker(env={"TOKENLOOM_INTERNAL_SECRET": "stale"}) as worker:
        worker.wait_for("--internal-secret is missing or differs")
        assert [model.workers for model in client_of(BOB).list_models()] == [1]
        its = {f"127.0.0.1:{each.laddr.port}" for each in worker.net_connections("tcp")}
        commands = [each["cmd"] for each in guarded.store().client_list() if each["addr"] in its]
        assert commands
        assert "blpop" not in commands


def test_the_command_line_calls_through_the_guards(guarded, pem):
    tls = pem["client"]
    flags = ("--address", guarded.front.address, "--max-new-tokens=2", "--tls-ca", tls.ca)
    flags += ("--client-cert", tls.cert, "--client-key", tls.key)
    assert run("generate", *flags, "the", env={"TOKENLOOM_API_KEY": BOB}).returncode == 0
    assert run("generate", *flags, "the").stderr == "Error: the gateway needs an --api-key\n"
    assert "add --tls or --tls-ca" in run("generate", *flags[:2], "the").stderr


def test_a_file_that_cannot_be_used_is_named_at_start(bare, pem, tmp_path):
    server = pem["server"]
    for flags, words in (
        (("--tls-cert", server.cert), "both --tls-cert and --tls-key"),
        (("--tls-cert", server.cert, "--tls-key", pem["client"].key), "is not the unencrypted"),
        (("--tls-cert", server.key, "--tls-key", server.key), "holds no PEM certificate"),
        (("--tls-cert", tmp_path / "none", "--tls-key", server.key), "none: No such file"),
        (("--api-keys", tmp_path), "Is a directory"),
        (internal(server)[1:], "needs all of"),
    ):
        process = bare.start("serve", "--port=0", "--model", bare.model, *flags)
        assert process.wait() == 1
        assert [words in line for line in process.output().splitlines()] == [True]
