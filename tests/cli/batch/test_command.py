"""`tokenloom batch` as a process, against the real service."""

import contextlib
import json
import os
import pty
import subprocess

import pytest

from tests.support import tiny
from tests.support.processes import TOKENLOOM, environment, run, wait_until
from tokenloom import Client, TokenloomError


@pytest.fixture
def batch(tiny_service, tmp_path):
    def records(source, *flags, **options):
        output = tmp_path / "out.jsonl"
        done = run(
            "batch", source, "--address", tiny_service, "--output", output, *flags, **options
        )
        lines = output.read_text().splitlines() if output.exists() else []
        return done, [json.loads(line) for line in lines]

    return records


def test_each_row_gets_its_own_answer_or_error_in_order(batch, tiny_service):
    rows = [
        {"id": "slow", "prompt": " the cat ", "max_new_tokens": 60, "ignore_eos": True},
        {"prompt": "a", "top_p": 7},
        {"prompt": [5, 6], "num_beams": 2, "logprobs": 1},
        {"prompt": "a", "temperature": 1.5},
        {"prompt": "a", "temperature": 1.5},
        {"prompt": "a", "seed": 3},
        {"prompt": "a", "max_new_tokens": 10**400},
    ]
    lines = "\n\n".join(map(json.dumps, rows))
    done, records = batch("-", "--max-new-tokens=8", stdin=lines.encode())
    assert done.returncode == 3
    assert "line 3: top_p is 7" in done.stderr
    assert [record["id"] for record in records] == ["slow", 2, 3, 4, 5, 6, 7]
    assert [record["row"] for record in records if "error" in record] == [2, 7]
    assert ("seed" in records[0], records[5]["seed"]) == (False, 3)
    assert records[3]["outputs"] != records[4]["outputs"]
    with Client(tiny_service) as client:
        for row, record in zip(rows, records, strict=True):
            if "error" not in record:
                settings = {"max_new_tokens": 8, "seed": record.get("seed")} | row
                settings.pop("id", None)
                answer = client.generate(settings.pop("prompt"), **settings)
                (output,) = record["outputs"]
                assert (output["text"], output["token_ids"]) == (answer.text, answer.token_ids)


def test_openais_requests_and_messages_run_on_a_template_that_reads_the_clock(deployment, tmp_path):
    tiny.save_model(folder := tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%d %b %Y') }}"
        "{% for m in messages %} {{ m.role }} {{ m.name }}: {{ m.content }}{% endfor %}"
    )
    deployment.serve(f"--model=m={folder}", "--threads=1")
    plain = [{"role": "user", "content": "Hi", "name": "bob"}]
    parts = [plain[0] | {"content": [{"type": "text", "text": "Hi"}]}]
    body = {"model": "m", "messages": parts, "max_tokens": 4, "seed": 1, "top_p": 0}
    rows = [
        {"custom_id": "r", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"messages": parts, "max_tokens": 4},
    ]
    with Client(deployment.address) as client:
        dated = f"{client.list_models()[0].fingerprint}@2001-02-03"
        answer = client.generate(plain, max_new_tokens=4, logprobs=0, fingerprint=dated)
    flags = ("--address", deployment.address, f"--fingerprint={dated}", "--logprobs=0")
    output, lines = tmp_path / "out.jsonl", "\n".join(map(json.dumps, rows)).encode()
    assert run("batch", "-", "--output", output, *flags, stdin=lines).returncode == 0
    records = [json.loads(line) for line in output.read_text().splitlines()]
    logprobs = answer.outputs[0].logprobs
    assert [(r["id"], r["outputs"][0]["logprobs"]) for r in records] == [
        ("r", logprobs),
        (2, logprobs),
    ]


def test_a_table_from_excel_is_read_as_its_refusal_advises(batch, tmp_path):
    (source := tmp_path / "in.csv").write_bytes("id;prompt\r\n1;“Café”\r\n".encode("cp1252"))
    done, _ = batch(source)
    assert (done.returncode, "--encoding cp1252" in done.stderr) == (1, True)
    done, (record,) = batch(source, "--encoding", "cp1252", "--max-new-tokens=1")
    assert (done.returncode, record["prompt"]) == (0, "“Café”")


def test_a_column_is_scored(batch, tiny_service, tmp_path):
    (source := tmp_path / "in.csv").write_text("Title\nKey;Line\nk; the mat\n", encoding="utf-16")
    flags = ("--score", "--column=line", "--id-column=key", "--context=a dog")
    done, (record,) = batch(source, *flags)
    with Client(tiny_service) as client:
        score = client.score(" the mat", context="a dog")
        with pytest.raises(TokenloomError, match="FAILED_PRECONDITION"):
            client.score("a", fingerprint="another")  # What keeps a job on one model.
    assert (done.returncode, record["id"], record["text"]) == (0, "k", " the mat")
    assert (record["logprob"], record["perplexity"]) == (score.logprob, score.perplexity)


@pytest.mark.parametrize(
    ("flag", "status", "cause"),
    [("--top-p=7", 1, "top_p is 7"), ("--stride=4", 2, "needs --score")],
)
def test_a_bad_flag_is_reported_once_and_leaves_no_file(batch, tmp_path, flag, status, cause):
    done, _ = batch("-", flag, stdin=b"a\nb\n")
    assert (done.returncode, done.stderr.count(cause), list(tmp_path.iterdir())) == (status, 1, [])


def test_the_output_is_neither_the_input_nor_standard_output(tiny_service, tmp_path):
    (source := tmp_path / "in.txt").write_text("a\n")
    for output, cause in ((source, "is the input"), ("-", "needs a file")):
        done = run("batch", source, "--address", tiny_service, "--output", output)
        assert (done.returncode, cause in done.stderr) == (2, True)
    assert source.read_text() == "a\n"


def test_a_job_that_is_killed_ends_as_an_unbroken_one_does(tiny_service, tmp_path):
    (source := tmp_path / "in.txt").write_text("".join(f"the cat {n % 50}\n" for n in range(160)))
    flags = ("batch", source, "--address", tiny_service, "--top-p=0.9", "--max-new-tokens=8")
    assert run(*flags, "--output", whole := tmp_path / "whole.jsonl").returncode == 0

    command = [TOKENLOOM, *flags, "--output", broken := tmp_path / "broken.jsonl"]
    with subprocess.Popen([*command, "--concurrency=1"], env=environment()) as process:
        wait_until(lambda: broken.exists() and broken.stat().st_size)
        process.kill()
    assert broken.stat().st_size < whole.stat().st_size

    ours, theirs = pty.openpty()
    env = environment(TERM="xterm", COLUMNS="120")
    shown = b""
    with subprocess.Popen([*command, "--concurrency=3"], stderr=theirs, env=env) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while piece := terminal.read(4096):  # It fails once the process has gone.
                shown += piece
    assert (process.returncode, broken.read_bytes()) == (0, whole.read_bytes())
    assert b"Continuing after row" in shown
    assert b" tokens/s, 0:0" in shown
