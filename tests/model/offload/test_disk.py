import errno
import fcntl
import os
import stat
import threading
import time

import numpy as np
import pytest

from tokenloom.runtime.errors import FatalError
from tokenloom_model.offload import disk
from tokenloom_model.offload.disk import DiskStore, private_folder

SIZE, ON_DISK = 5000, 8192


def block(seed):
    return np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8)


def store(folder, blocks=20, namespace="a"):
    return DiskStore(private_folder(folder), blocks * ON_DISK, namespace, SIZE)


def files(folder):
    return [path for path in folder.glob("*/*/*") if path.is_file()]


def test_a_block_is_found_only_in_its_own_namespace(tmp_path):
    store(tmp_path).write(b"key", block(1))
    assert np.array_equal(store(tmp_path).read(b"key"), block(1))
    other = store(tmp_path, namespace="b")
    assert (other.has(b"key"), other.touch(b"key"), other.read(b"key")) == (False, False, None)


def test_nothing_is_open_to_other_users(tmp_path):
    private_folder(tmp_path).chmod(0o2770)
    before = os.umask(0)
    try:
        store(tmp_path).write(b"key", block(1))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in tmp_path.rglob("*")} == {0}


def test_a_folder_that_someone_else_could_have_filled_is_refused(tmp_path, monkeypatch):
    (tmp_path / f"tokenloom-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(FatalError, match="is a link or belongs to another user"):
        private_folder(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(FatalError, match="is a link or belongs to another user"):
        private_folder(tmp_path)


def test_a_limit_too_small_to_be_of_use_is_refused(tmp_path):
    with pytest.raises(FatalError, match="fewer than ten"):
        store(tmp_path, blocks=9)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1],
        lambda data, other: b"",
        lambda data, other: bytes(len(data)),
        lambda data, other: bytes([data[0] ^ 1]) + data[1:],
        lambda data, other: other,
    ],
)
def test_a_damaged_or_misplaced_block_is_dropped(tmp_path, damage):
    (mine := store(tmp_path)).write(b"key", block(1))
    (path,) = files(tmp_path)
    mine.write(b"other", block(2))
    (other,) = set(files(tmp_path)) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert (mine.read(b"key"), mine.has(b"key")) == (None, False)


def test_the_least_recently_used_go_first_whoever_wrote_them(tmp_path):
    old, new = store(tmp_path, namespace="old"), store(tmp_path)
    for number in range(20):
        old.write(b"%d" % number, block(number))
        os.utime(old._path(b"%d" % number), (number, number))
    assert old.touch(b"0")
    new.write(b"key", block(1))
    assert [number for number in range(20) if not old.has(b"%d" % number)] == [1, 2]


def test_writers_together_never_pass_the_limit(tmp_path):
    def write(name):
        mine = store(tmp_path, namespace=name)
        for number in range(60):
            mine.write(b"%d" % number, block(number))

    folder, counts = private_folder(tmp_path), []
    for thread in (threads := [threading.Thread(target=write, args=(name,)) for name in "abc"]):
        thread.start()
    while any(thread.is_alive() for thread in threads):
        with open(folder / "usage", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            counts.append(len({path.name[:32] for path in files(tmp_path)}))
        time.sleep(0.001)
    assert max(counts) <= 20
    assert 15 <= len(files(tmp_path)) <= 20


@pytest.mark.parametrize("usage", [b"", b"junk", bytes(7) + b"\x01" + bytes(8)])
def test_a_damaged_count_is_made_anew(tmp_path, usage):
    mine = store(tmp_path)
    for number in range(30):
        mine.write(b"%d" % number, block(number))
        (private_folder(tmp_path) / "usage").write_bytes(usage)
    assert 18 <= len(files(tmp_path)) <= 20


def test_a_full_disk_is_logged_once_and_used_again_later(tmp_path, monkeypatch, caplog):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    mine = store(tmp_path)
    for number in range(10):
        mine.write(b"%d" % number, block(number))
    monkeypatch.setattr(disk, "_RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        mine.write(b"key", block(1))
        assert len(files(tmp_path)) == 9  # It has made room, and left no part of a file.
        mine.write(b"key", block(1))
    assert caplog.text.count("No space left") == 1
    mine.write(b"key", block(1))
    assert np.array_equal(mine.read(b"key"), block(1))


def test_a_lock_that_is_never_let_go_is_logged_and_not_waited_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.05)
    (mine := store(tmp_path)).write(b"one", block(1))
    with open(next(tmp_path.glob("*/usage"))) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        mine.write(b"two", block(2))
    assert (mine.has(b"two"), "held its lock too long" in caplog.text) == (False, True)


def test_the_folder_may_be_deleted_while_it_is_in_use(tmp_path):
    (mine := store(tmp_path)).write(b"key", block(1))
    private_folder(tmp_path).rename(tmp_path.parent / f"{tmp_path.name}-gone")
    assert mine.read(b"key") is None
    mine.write(b"key", block(1))
    assert mine.has(b"key")
    assert stat.S_IMODE(next(tmp_path.iterdir()).stat().st_mode) == 0o700
