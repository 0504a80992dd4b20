import errno
import os

import pytest

from tokenloom.cli.transcript_output import write_new
from tokenloom.runtime.errors import FatalError


def failing(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.fixture(params=["with hard links", "without"])
def path(request, tmp_path, monkeypatch):
    if request.param == "without":
        monkeypatch.setattr(os, "link", failing(OSError(errno.EPERM, "Operation not permitted")))
    return tmp_path / ("n" * 251 + ".srt")


def test_a_new_file_has_the_usual_permissions_and_no_draft_beside_it(path):
    write_new(path, b"whole")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"whole")
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


def test_a_file_that_appears_meanwhile_is_kept(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: path.write_bytes(b"theirs"))
    with pytest.raises(FatalError, match=f"cannot write {path}: File exists"):
        write_new(path, b"ours")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"theirs")


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space"), FatalError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_full_disk_or_ctrl_c_leaves_nothing(tmp_path, monkeypatch, step, error, raised):
    monkeypatch.setattr(os, "link", failing(OSError(errno.EPERM, "Operation not permitted")))
    monkeypatch.setattr(os, step, failing(error))
    with pytest.raises(raised):
        write_new(tmp_path / "a.srt", b"whole")
    assert not list(tmp_path.iterdir())
