"""Stopping and continuing a job, in this process and against a stand-in for the service."""

import contextlib
import fcntl
import hashlib
import json
from pathlib import Path

import grpc
import pytest

from tests.cli.batch.stand_in import keep_lines, record, run, start, stored, written
from tokenloom.cli.batch import job
from tokenloom.cli.batch.job import Meter
from tokenloom.cli.batch.rows import Row
from tokenloom.cli.batch.tasks import Generate
from tokenloom.runtime.errors import FatalError

FLAGS = ("--max-new-tokens=4", "--top-p=0.5", "--seed=7", "--stop=x")


def test_a_job_of_version_1_continues_from_any_byte(service):
    whole = stored()
    output = whole["out.jsonl"]
    ends = [at for at, byte in enumerate(output) if byte == ord("\n")]
    for cut in {*range(1, len(output), 23), *ends, *(end + 1 for end in ends)}:
        Path("out.jsonl").write_bytes(output[:cut])
        service.asked.clear()
        assert run(*FLAGS) == 3
        assert stored() == whole
        assert ("first" in service.asked) == (cut <= ends[0])


@pytest.mark.parametrize(
    ("flags", "change", "cause"),
    [
        (FLAGS[1:], {}, "other settings: max_new_tokens was 4, not unset"),
        ((*FLAGS, "--seed=8"), {}, "seed was 7, not 8"),
        (("--score",), {}, "was to generate, not to score"),
        (FLAGS, {"in.jsonl": lambda data: data.replace(b"last", b"lost")}, "other input"),
        (FLAGS, {"in.jsonl": lambda data: data + b'"more"\n'}, r"\(4 rows, not 5\)"),
        (FLAGS, {"out.jsonl": lambda data: data.split(b"\n", 1)[1]}, "line 1 of out.jsonl"),
        (FLAGS, {"out.jsonl": lambda data: data + b"a note"}, "line 5 of out.jsonl"),
        (FLAGS, {"out.jsonl.job.json": lambda data: b"{}"}, "not a job's record"),
        (
            FLAGS,
            {"out.jsonl.job.json": lambda data: data.replace(b'"version": 1', b'"version": 99')},
            "upgrade Tokenloom",
        ),
    ],
)
def test_the_output_of_another_job_is_refused_and_left_alone(service, flags, change, cause):
    for name, edit in change.items():
        Path(name).write_bytes(edit(Path(name).read_bytes()))
    before = stored()
    with pytest.raises(FatalError, match=cause):
        run(*flags)
    assert stored() == before


@pytest.mark.parametrize(
    ("name", "text", "flags", "second", "word"),
    [
        ("a.jsonl", '"a"\n{"prompt": "b", "max_tokens": 2}\n', (), None, "when this job began"),
        ("a.jsonl", '"a"\n{"custom_id": "r", "body": {"prompt": "b"}}\n', (), None, "no 'prompt'"),
        ("a.jsonl", '{"q": "a"}\n{"q": "b", "max_tokens": 2}\n', ("--column=q",), "b", "began"),
        ("a.csv", "prompt,seed\na,1\nb,2\n", (), "b", "'seed' was not read"),
        ("a.csv", 'prompt,x\na,1\n"b,2\nc",3\n', (), "b,2\nc", "a quote on line 3"),
    ],
)
def test_a_job_of_version_1_keeps_the_rows_that_it_began_with_and_says_what_they_lack(
    service, capsys, name, text, flags, second, word
):
    start(["a"])
    Path(name).write_text(text)
    rows = [[1, "a", [], False], [2, second, [], second is None]]
    digest = hashlib.sha256("".join(json.dumps(row) + "\n" for row in rows).encode()).hexdigest()
    first = {"format": "tokenloom-batch", "version": 1, "task": "generate", "rows": 2}
    first |= {"rows_sha256": digest, "settings": {}, "model": "m", "fingerprint": "f1"}
    Path("out.jsonl.job.json").write_text(json.dumps(first))
    run(*flags, source=name)
    assert [line.get("prompt") for line in written()] == ["a", second]
    assert (record(), word in capsys.readouterr().err) == (first, True)


def test_answers_that_ran_out_of_tokens_are_counted_over_every_run(service, capsys):
    assert start(["a", "b"]) == 0
    assert "2 of 2 rows ran out of tokens;" in capsys.readouterr().err
    assert start(["a", {"prompt": "b", "regex": "c+"}, "d"]) == 3
    assert "line 2: the answer ran out of tokens before the format" in capsys.readouterr().err
    keep_lines(2)
    assert run() == 3
    assert "3 of 3 rows ran out of tokens, 1 of them before their format" in capsys.readouterr().err


def test_a_salt_is_sent_but_not_stored_and_may_change(service):
    start(["a", {"prompt": "b", "cache_salt": "own"}], "--cache-salt=first")
    keep_lines(1)
    run("--cache-salt=second")
    assert [each["cache_salt"] for each in service.options] == ["first", "own", "own"]
    assert record()["settings"] == {}


def test_biases_and_a_prefill_are_settings_of_the_job_and_of_a_row(service):
    flags = ("--logit-bias=7=-1.5", "--prefill=Sure")
    start(["a", {"prompt": "b", "prefill": "No", "logit_bias": {"8": 1}}], *flags)
    assert [chat[-1]["content"] for chat in service.asked] == ["Sure", "No"]
    assert [(each["logit_bias"], each["continue_final_message"]) for each in service.options] == [
        ({7: -1.5}, True),
        ({8: 1}, True),
    ]
    assert run(*flags) == 0
    with pytest.raises(FatalError, match="logit_bias was"):
        run("--logit-bias=7=2", flags[1])


def test_another_model_is_refused(service):
    service.fingerprint = "f2"
    with pytest.raises(FatalError, match=r"ran on m \(f1\), and the model here is m \(f2\)"):
        run(*FLAGS)


def test_a_file_that_no_job_wrote_is_never_written_to(service):
    Path("notes.jsonl").write_text('{"mine": 1}\n')
    before = stored()
    with pytest.raises(FatalError, match=r"has no notes\.jsonl\.job\.json"):
        run(output="notes.jsonl")
    with pytest.raises(FatalError, match="no row to run"):
        run("--column=absent", output="new.jsonl")
    assert stored() == before


def test_two_runs_cannot_write_one_output(service):
    with open("out.jsonl") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(FatalError, match="another job is writing"):
            run(*FLAGS)


def test_an_outage_stops_the_job_and_is_never_written_as_a_rows_error(service):
    whole, first = stored()["out.jsonl"], record()
    Path("out.jsonl").unlink()
    service.faults["last"] = grpc.StatusCode.UNAVAILABLE
    with pytest.raises(FatalError, match="3 of 4 rows are written; run the same command again"):
        run(*FLAGS)
    run(*FLAGS)
    assert stored()["out.jsonl"] == whole
    assert record() == first | {"version": 2, "input_rules": 2, "date": "", "model_changes": []}


def test_a_job_waits_while_its_worker_restarts(service, monkeypatch):
    monkeypatch.setattr(job.time, "sleep", lambda seconds: None)
    Path("out.jsonl").unlink()
    service.faults["last"] = grpc.StatusCode.FAILED_PRECONDITION
    run(*FLAGS)
    assert "outputs" in json.loads(Path("out.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize(("size", "ahead"), [(10, 16), (20 << 20, 2)])
def test_only_so_much_of_the_input_is_held_at_once(service, size, ahead):
    rows = ((number, Row(number, "a", number), size) for number in range(1, 1000))
    call = {"priority": "bulk", "fingerprint": "f1"}
    with contextlib.closing(job.Job(Generate({}), service, call, 2).answers(rows)) as answers:
        assert next(answers).number == 1
        assert next(rows)[0] == ahead + 1


def test_the_rate_and_the_time_left_are_of_this_run_alone():
    now = [0.0]
    meter = Meter(done=900, total=1000, clock=lambda: now[0])
    for _ in range(10):
        meter.add(tokens=500)
    now[0] = 2.0
    assert meter.describe() == "910/1,000 rows, 2,500 tokens/s, 0:00:18 left"
