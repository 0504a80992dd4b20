import json
import os
from pathlib import Path

import click
import pytest

from tests.cli.batch.stand_in import keep_lines, record, run, start, stored, written
from tests.cli.batch.test_continuing import FLAGS
from tokenloom.cli.batch import pinning
from tokenloom.runtime.errors import FatalError

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def test_a_job_whose_fingerprint_has_gone_goes_on_when_told_and_notes_the_row(service):
    whole, first = written(), record()
    keep_lines(1)
    service.fingerprint = "f2"
    with pytest.raises(FatalError, match="--allow-model-change"):
        run(*FLAGS)
    run(*FLAGS, "--allow-model-change")
    second = {"from_row": 2, "model": "m", "fingerprint": "f2"}
    added = {"version": 2, "input_rules": 1, "date": "", "model_changes": [second]}
    assert (written(), record()) == (whole, first | added)

    keep_lines(2)
    run(*FLAGS)  # The new fingerprint is now the job's own.
    keep_lines(3)
    service.fingerprint = "f1"
    with pytest.raises(FatalError, match=r"ran on m \(f2\)"):
        run(*FLAGS)
    run(*FLAGS, "--allow-model-change")
    assert record()["model_changes"] == [second, {"from_row": 4, "model": "m", "fingerprint": "f1"}]


def test_a_change_is_noted_only_while_it_has_answered_a_row(service):
    before = stored()
    service.fingerprint = "f2"
    run(*FLAGS, "--allow-model-change")
    assert stored() == before
    keep_lines(2)
    run(*FLAGS, "--allow-model-change")
    keep_lines(1)
    service.fingerprint = "f1"
    run(*FLAGS)
    assert record()["model_changes"] == []


def test_a_record_that_cannot_be_saved_leaves_the_old_one_and_runs_no_row(service, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    keep_lines(1)
    before, service.fingerprint = stored(), "f2"
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FatalError, match=r"cannot write out\.jsonl\.job\.json: No space"):
        run(*FLAGS, "--allow-model-change")
    assert stored() == before


def test_chats_keep_the_day_on_which_the_job_began(service, monkeypatch):
    monkeypatch.setattr(pinning, "today", lambda: "2030-12-31")
    start([CHAT, "text", CHAT])
    keep_lines(1)
    monkeypatch.setattr(pinning, "today", lambda: "2031-01-01")
    run()
    dated = "f1@2030-12-31"
    assert [each["fingerprint"] for each in service.options] == [dated, "f1", dated, "f1", dated]


def test_a_record_without_a_day_gets_todays_and_keeps_it(service, monkeypatch):
    start(["a", "b"], "--chat")
    names = ("format", "task", "rows", "rows_sha256", "settings", "model", "fingerprint")
    first = {name: record()[name] for name in names} | {"version": 1}
    Path("out.jsonl.job.json").write_text(json.dumps(first))
    for day in ("2031-01-01", "2031-01-02"):
        keep_lines(1)
        monkeypatch.setattr(pinning, "today", lambda day=day: day)
        run("--chat")
        assert service.options[-1]["fingerprint"] == "f1@2031-01-01"


def test_a_date_in_the_fingerprint_flag_is_the_jobs(service):
    start([CHAT], "--fingerprint=f1@2020-02-29")
    assert service.options[-1]["fingerprint"] == "f1@2020-02-29"
    with pytest.raises(FatalError, match="had the date 2020-02-29, not 2020-03-01"):
        run("--fingerprint=f1@2020-03-01")
    with pytest.raises(click.UsageError, match="takes a date"):
        run("--fingerprint=f1@yesterday")


def test_only_a_job_that_takes_the_checkpoints_defaults_is_pinned_to_them(service):
    for row, pinned in ({"prompt": "a"}, "f1"), ({"body": {"prompt": "a"}}, "f1+d1"):
        service.defaults = "d1"
        start([row, row])
        assert record()["fingerprint"] == service.options[-1]["fingerprint"] == pinned
    keep_lines(1)
    service.defaults = "d2"
    with pytest.raises(FatalError, match=r"ran on m \(f1\+d1\).*--allow-model-change"):
        run()
