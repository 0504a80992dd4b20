"""Writes a file whole or not at all, and never over another."""

import contextlib
import os
import secrets
from pathlib import Path

from tokenloom.runtime.errors import FatalError


def write_new(path: Path, data: bytes) -> None:
    """A kill may leave a hidden draft beside it, which is in no later run's way."""
    draft = path.with_name(f".tokenloom-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)  # Unlike a rename, it fails if the name is taken.
        except OSError:
            _claim_and_rename(draft, path)
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _claim_and_rename(draft: Path, path: Path) -> None:
    """For file systems without hard links, such as FAT. It too fails if the name is taken."""
    path.touch(exist_ok=False)
    try:
        draft.replace(path)
    except BaseException:
        if draft.exists():
            path.unlink()
        raise
