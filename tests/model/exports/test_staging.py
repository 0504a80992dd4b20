import errno
import os
import shutil
import signal
import stat

import pytest

from tokenloom.runtime.errors import FatalError
from tokenloom_model.exports.staging import staged


def fill(target, then=lambda: None):
    with staged(target) as staging:
        (staging / "file").write_text("ours")
        then()


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_folder_appears_only_when_whole_and_with_the_umasks_permissions(tmp_path):
    target, seen = tmp_path / "new/model", []
    previous = os.umask(0o027)
    try:
        fill(target, lambda: seen.append(target.exists()))
    finally:
        os.umask(previous)
    assert (seen, tree(tmp_path)) == ([False], ["new", "new/model", "new/model/file"])
    assert (mode(target), mode(target / "file")) == (0o750, 0o640)


def test_an_empty_folder_keeps_its_permissions_and_the_links_to_it(tmp_path):
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "link").symlink_to("real")
    fill(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tree(tmp_path / "real"), mode(tmp_path / "real")) == (["file"], 0o700)


@pytest.mark.parametrize(
    ("target", "named"),
    [
        ("full", "is not empty"),
        ("full/.theirs", "is a file"),
        ("full/.theirs/model", "is not a folder"),
        ("here", "is the current folder"),
        ("x" * 300, "too long"),
    ],
)
def test_a_place_that_is_taken_is_refused_untouched(tmp_path, monkeypatch, target, named):
    for name in ("full", "here"):
        (tmp_path / name).mkdir()
    (tmp_path / "full/.theirs").write_text("theirs")
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(FatalError, match=named):
        fill(tmp_path / target)
    assert tree(tmp_path) == ["full", "full/.theirs", "here"]


def test_a_full_disk_leaves_nothing_not_even_new_parents(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FatalError, match=r"cannot write .*a/b/model: No space left"):
        fill(tmp_path / "a/b/model")
    assert tree(tmp_path) == []


def test_a_second_interrupt_does_not_stop_the_cleaning_up(tmp_path, monkeypatch):
    def interrupt():
        signal.raise_signal(signal.SIGINT)

    remove = shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *a, **k: (interrupt(), remove(*a, **k)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fill(tmp_path / "model", interrupt)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert tree(tmp_path) == []


def test_of_two_at_once_the_first_to_finish_wins_and_neither_harms_the_other(tmp_path):
    def overtake():
        with staged(tmp_path / "model") as staging:
            (staging / "theirs").touch()
        assert len(list(tmp_path.glob(".*/file"))) == 1

    with pytest.raises(FatalError, match="is not empty"):
        fill(tmp_path / "model", overtake)
    assert tree(tmp_path) == ["model", "model/theirs"]
