"""Stopping and continuing a job, in this process and against a stand-in for the service."""

import contextlib
import fcntl
import json
import shutil
from pathlib import Path

import grpc
import pytest

from tokenloom import Generation, Model, Output, TokenloomError, Usage
from tokenloom.cli import connection
from tokenloom.cli.batch import job
from tokenloom.cli.batch.command import batch
from tokenloom.cli.batch.meter import Meter
from tokenloom.cli.batch.rows import Row
from tokenloom.cli.batch.tasks import Generate
from tokenloom.runtime.errors import FatalError

# Written by the first release. Never write them again: every release must continue them.
VERSION_1 = Path(__file__).parents[2] / "data/batch-v1"
FLAGS = ("--max-new-tokens=4", "--top-p=0.5", "--seed=7", "--stop=x")


class Service:
    def __init__(self):
        self.fingerprint, self.asked, self.faults = "f1", [], {}

    def list_models(self, **options):
        return [Model("m", 64, 1, "cpu", "float32", True, self.fingerprint)]

    def stream(self, prompt, **options):
        yield None

    def generate(self, prompt, seed=None, **options):
        assert (options["priority"], options["fingerprint"]) == ("bulk", self.fingerprint)
        self.asked.append(prompt)
        if code := self.faults.pop(str(prompt), None):
            raise TokenloomError(code, "no worker")
        output = Output(0, f"after {prompt}", [1, 2], "length", [-0.5, -float("inf")])
        return Generation([output], usage=Usage(3, len(self.asked), 2), seed=seed)


@pytest.fixture
def service(monkeypatch, tmp_path):
    service = Service()
    monkeypatch.setattr(connection, "connect", lambda flags: contextlib.nullcontext(service))
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "job"))
    return service


def run(*flags, source="in.jsonl", output="out.jsonl"):
    return batch.main([source, "--output", output, *flags], standalone_mode=False)


def stored():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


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
    whole = stored()
    Path("out.jsonl").unlink()
    service.faults["last"] = grpc.StatusCode.UNAVAILABLE
    with pytest.raises(FatalError, match="3 of 4 rows are written; run the same command again"):
        run(*FLAGS)
    run(*FLAGS)
    assert stored() == whole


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
