"""`serve`, and the commands that start it, restart a child, and their streams go on unchanged."""

import contextlib
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.faults.streams import Reader, whole
from tests.support import speech, tiny
from tests.support.processes import alive, check_signal_ends_all, free_port, health, run
from tests.support.sabotage import HANGS
from tests.support.watching import Scrape
from tokenloom import Client, TokenloomError

LONG = {"max_new_tokens": 3000, "ignore_eos": True, "seed": 7, "top_p": 0.9, "logprobs": 1}
SHORT = {"max_new_tokens": 5, "ignore_eos": True}
HASTY = ("--queue-timeout=1", "--worker-timeout=2", "--threads=1")


def child_of(parent, role, model="", other_than=None):
    def find():
        for child in parent.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                words = child.cmdline()
                if words[4:5] == [role] and child != other_than and model in " ".join(words):
                    return child
        return None

    return parent.wait_until(find)


def wait_for(server, words, times=1):
    server.wait_until(lambda: server.output().count(words) >= times)


def without_warnings(command):
    return re.sub(r"\d\d:\d\d:\d\d warning: .*\n", "", command.output())


def client_of(deployment):
    """It never retries, so what it gets is the gateway's doing alone."""
    return deployment.enter_context(Client(deployment.address, model="a", retry_timeout=0))


def redis_flags(deployment, queue):
    deployment.redis_server = queue == "redis" and deployment.redis()
    return ["--redis-url", deployment.redis_url] if queue == "redis" else []


@pytest.mark.parametrize("queue", ["embedded", "redis"])
def test_a_stream_outlasts_a_restart_that_takes_longer_than_the_queue_timeout(
    deployment, tiny_model, other_model, queue
):
    models = (f"--model=a={tiny_model}", f"--model=b={other_model}")
    metrics = f"--metrics-port={(port := free_port())}"
    server = deployment.serve(*models, *HASTY, metrics, *redis_flags(deployment, queue))
    client, worker = client_of(deployment), child_of(server, "worker", "--model=a=")
    short = client.generate("a dog", **SHORT)
    reader = Reader(client, "the cat", **LONG).under_way()
    worker.kill()
    (successor := child_of(server, "worker", "--model=a=", other_than=worker)).suspend()
    arrivals = [Reader(client, "a dog", fingerprint=f, **SHORT) for f in ("", short.fingerprint)]
    assert client.generate("the", model="b", **SHORT).usage
    time.sleep(4)
    states = [health(deployment.address, name) for name in ("readiness", "liveness")]
    assert states == ["NOT_SERVING", "SERVING"]
    assert not any(each.ended for each in (reader, *arrivals))
    successor.resume()
    assert reader.result() == whole([client.generate("the cat", **LONG)])
    assert [each.result() for each in arrivals] == [whole([short])] * 2
    assert health(deployment.address) == "SERVING"
    assert Scrape(f"127.0.0.1:{port}")("generation_tokens_total")
    assert re.findall("Restarting (.*):", server.output()) == ["the worker for a"]
    assert "No metrics" not in server.output()


@pytest.mark.parametrize("queue", ["embedded", "redis"])
def test_requests_wait_for_the_tokenizer_workers_restart(deployment, tiny_model, queue):
    server = deployment.serve(f"--model=a={tiny_model}", *HASTY, *redis_flags(deployment, queue))
    client, tokenizer = client_of(deployment), child_of(server, "tokenizer")
    expected = whole([client.generate("a dog", **SHORT)])
    tokenizer.kill()
    (successor := child_of(server, "tokenizer", other_than=tokenizer)).suspend()
    arrival = Reader(client, "a dog", **SHORT)
    time.sleep(3)
    states = [health(deployment.address, name) for name in ("readiness", "liveness")]
    assert states == ["NOT_SERVING", "SERVING"]
    assert client.generate([5, 6], **SHORT).usage
    successor.resume()
    assert arrival.result() == expected
    assert health(deployment.address) == "SERVING"


def test_children_that_hang_are_replaced(deployment, tiny_model):
    server = deployment.serve(f"--model=a={tiny_model}", *HASTY)
    client, frozen = client_of(deployment), server.children()
    reader = Reader(client, "the cat", **LONG).under_way()
    for child in frozen:
        child.suspend()
    arrival = Reader(client, "the cat", **LONG)
    assert reader.result() == arrival.result()
    assert not alive(frozen)
    assert server.output().count("it hung for 6 s") == 2


def test_a_request_that_hangs_the_engine_fails_alone_and_serve_goes_on(
    cold_deployment, tiny_model, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nfrom tests.support.sabotage import sabotage\n"
        "if 'worker' in sys.orig_argv:\n    sabotage(0, hangs=True)\n"
    )
    roots = [tmp_path, Path(__file__).parents[2], *os.environ.get("PYTHONPATH", "").split(":")]
    monkeypatch.setenv("PYTHONPATH", ":".join(map(str, roots)))
    server = cold_deployment.serve(f"--model=a={tiny_model}", "--step-timeout=2", *HASTY)
    client = client_of(cold_deployment)
    with pytest.raises(TokenloomError, match="INTERNAL: 3 workers for a died or hung"):
        client.generate(HANGS, **SHORT)
    assert client.generate("the", **SHORT).usage
    assert server.output().count("it hung for 6 s") == 3


def test_a_worker_restarts_while_redis_is_down(deployment, tiny_model):
    flags = (f"--model=a={tiny_model}", "--threads=1", *redis_flags(deployment, "redis"))
    server, client = deployment.serve(*flags), client_of(deployment)
    worker = child_of(server, "worker")
    reader = Reader(client, "the cat", **LONG).under_way()
    worker.kill()
    deployment.redis_server.kill()
    wait_for(server, "Restarted the worker")
    deployment.redis()
    assert reader.result() == whole([client.generate("the cat", **LONG)])


@pytest.mark.parametrize(
    ("role", "title"), [("worker", "the worker for a"), ("tokenizer", "the tokenizer worker")]
)
def test_a_child_that_keeps_dying_ends_serve(deployment, tiny_model, role, title):
    server = deployment.serve(f"--model=a={tiny_model}")
    children, victim = server.children(), None
    for _ in range(6):
        (victim := child_of(server, role, other_than=victim)).kill()
    assert (server.wait(60), alive(children)) == (1, [])
    assert server.output().endswith(
        f"Error: {title} keeps dying, after 5 restarts: {title} was killed by signal 9\n"
    )


@pytest.mark.parametrize("role", ["worker", "tokenizer"])
def test_a_child_never_comes_back_with_other_files(deployment, tiny_model, tmp_path, role):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    server = deployment.serve(f"--model=a={folder}", "--threads=1")
    tokenizer = tiny.sentencepiece_tokenizer() if role == "tokenizer" else None
    shutil.rmtree(folder)
    tiny.save_model(folder, tokenizer=tokenizer, seed=1, max_position_embeddings=500_000)
    reader = Reader(client_of(deployment), "the", **LONG | {"max_new_tokens": 400_000}).under_way()
    child_of(server, role).kill()
    assert server.wait(120) == 1
    assert re.search(f"Error: the {role} .*would give other answers", server.output())
    assert server.output().count("joined") == 1
    with pytest.raises(TokenloomError):
        reader.result()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_in_the_middle_of_a_restart_leaves_no_process(deployment, tiny_model, number):
    server = deployment.serve(f"--model=a={tiny_model}")
    (worker := child_of(server, "worker")).kill()
    children = [child_of(server, "worker", other_than=worker), child_of(server, "tokenizer")]
    check_signal_ends_all(server, children, number)


def test_generate_outlives_its_worker_and_its_service_and_admits_nobody_else(
    deployment, tiny_model
):
    flags = ("--model", tiny_model, "--threads=1", "--ignore-eos", "--max-new-tokens=6000")
    flags += ("--seed=7", "--top-p=0.9", "the cat")
    command = deployment.start("generate", *flags)
    command.wait_until(command.output)
    child_of(command, "worker").kill()
    service = child_of(command, "serve")
    refusals = set()
    for port in {each.laddr.port for each in service.net_connections() if each.status == "LISTEN"}:
        with Client(f"127.0.0.1:{port}") as stranger, pytest.raises(TokenloomError) as caught:
            stranger.list_models()
        refusals.add(caught.value.code.name)
    assert refusals == {"UNAUTHENTICATED"}
    time.sleep(0.5)
    before = without_warnings(command)
    command.wait_until(lambda: without_warnings(command) != before)
    service.kill()
    assert command.wait(200) == 0
    assert "Restarting the service" in command.output()
    assert without_warnings(command) == run("generate", *flags).stdout


def test_a_batch_job_outlives_its_worker(deployment, tiny_model, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("the cat\n" * 60)
    flags = ("--model", tiny_model, "--ignore-eos", "--max-new-tokens=100", "--concurrency=1")
    command = deployment.start("batch", rows, "--output", output := tmp_path / "out.jsonl", *flags)
    command.wait_until(lambda: output.exists() and output.read_text())
    child_of(command, "worker").kill()
    assert command.wait(200) == 0
    assert "Restarting the worker" in command.output()
    answers = [json.loads(line)["outputs"] for line in output.read_text().splitlines()]
    assert answers == answers[:1] * 60


def test_a_transcription_outlives_its_worker(deployment, tmp_path):
    (audio := tmp_path / "talk.wav").write_bytes(
        speech.encode(speech.recite(speech.CLEAR * 4, pause=1), "wav", "pcm_s16le", speech.RATE)
    )
    flags = ("--model", speech.WHISPER_TINY, "--threads=1", "--format=srt", audio)
    command = deployment.start("transcribe", *flags)
    command.wait_until(command.output)
    child_of(command, "worker").kill()
    assert command.wait(200) == 0
    assert "Restarting the worker" in command.output()
    assert without_warnings(command) == run("transcribe", *flags).stdout


def test_a_command_names_the_child_that_keeps_dying(deployment, tiny_model):
    flags = ("--model", f"a={tiny_model}", "--ignore-eos", "--max-new-tokens=400000")
    command, victim = deployment.start("generate", *flags, "a"), None
    command.wait_until(command.output)
    for _ in range(6):
        (victim := child_of(command, "worker", other_than=victim)).kill()
    assert command.wait(60) == 1
    assert "Error: the worker for a keeps dying" in command.output().splitlines()[-1]
    assert "Traceback" not in command.output()
