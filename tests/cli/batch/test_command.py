"""`tokenloom batch` as a process, against the real service."""

import contextlib
import json
import os
import pty
import subprocess

import pytest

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
