"""Makes a folder appear whole or not at all, by building it beside its place and renaming it."""

import contextlib
import fcntl
import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from tokenloom.runtime.errors import FatalError

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def check_vacant(target: Path) -> Path:
    """Returns the real path at which `staged` can put the folder. Raises FatalError."""
    place = Path(os.path.realpath(target))
    try:
        if place.exists():
            if not place.is_dir():
                raise FatalError(f"{target} is a file; name a new or empty folder")
            if any(place.iterdir()):
                raise FatalError(f"{target} is not empty; name a new folder, or remove it first")
            if place.is_mount() or place == Path.cwd():
                kind = "a mount point" if place.is_mount() else "the current folder"
                raise FatalError(
                    f"{target} is {kind}, which cannot be replaced in one step; "
                    f"name a folder inside it, such as {target / 'model'}"
                )
        above = next(parent for parent in place.parents if parent.exists())
    except OSError as error:
        raise _unwritable(target, error) from error
    if not (above.is_dir() and os.access(above, os.W_OK | os.X_OK)):
        raise FatalError(f"cannot write {target}: {above} is not a folder that may be written")
    return place


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a folder to fill with files, which becomes `target` if the block ends well.

    The folder is locked meanwhile. One that nobody has locked was left by a killed process.
    """
    place = check_vacant(target)
    prefix = f".{place.name[:48]}.partial-export-"
    staging = place.with_name(prefix + secrets.token_hex(8))
    new_parents = [parent for parent in place.parents if not parent.exists()]
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(place.parent, prefix)
        staging.mkdir()
        with _locked(staging):
            if place.exists():
                staging.chmod(stat.S_IMODE(place.stat().st_mode))
            yield staging
            for path in (*staging.iterdir(), staging):
                _sync(path)
            check_vacant(target)  # For the message: the rename too refuses to replace any file.
            staging.rename(place)
        with contextlib.suppress(OSError):  # The folder is whole, and its parent may be unreadable.
            _sync(place.parent)
    except BaseException as error:
        with _undisturbed():
            shutil.rmtree(staging, ignore_errors=True)
            for parent in new_parents:
                with contextlib.suppress(OSError):
                    parent.rmdir()
        if isinstance(error, OSError):
            raise _unwritable(target, error) from error
        raise


def _unwritable(target: Path, error: OSError) -> FatalError:
    return FatalError(f"cannot write {target}: {error.strerror or error}")


def _remove_abandoned(parent: Path, prefix: str) -> None:
    for path in parent.iterdir():
        if path.name.startswith(prefix):
            with contextlib.suppress(OSError), _locked(path) as held:
                if held:
                    shutil.rmtree(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Yields False if another process has the lock, or the file system has no locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        yield held
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """A second Ctrl-C must not stop the cleaning up after the first."""
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
