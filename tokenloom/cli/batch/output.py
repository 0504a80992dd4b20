"""The output file: whole lines in the input's order, so that its length says how far a job got."""

import contextlib
import fcntl
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.cli.batch.record import AFRESH
from tokenloom.cli.batch.rows import Row
from tokenloom.cli.batch.tasks import Task
from tokenloom.cli.printing import json_line
from tokenloom.runtime.errors import FatalError, fatal_os_errors

VERSION = 1  # Of a line.


class Output:
    def __init__(self, path: Path, file: BinaryIO, task: Task):
        self.path = path
        self.rows = 0
        self.failed_rows = 0
        self.cut_rows = 0  # With an output that ran out of tokens.
        self.cut_formats = 0  # Of those, the rows whose output had to keep to a format.
        self._file = file
        self._task = task
        self._end = 0  # Of the last whole line.

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    def verify(self, rows: Iterable[tuple[int, Row, int]]) -> None:
        """Counts the lines that are there, each of which must be its row's. Changes nothing."""
        self._file.seek(0)
        unanswered = iter(rows)
        for line in self._file:
            entry = next(unanswered, None)
            if entry and not line.endswith(b"\n"):
                return  # The job was killed while it wrote this.
            fields = _parse(line)
            if not entry or any(fields.get(k) != v for k, v in self._opening(*entry[:2]).items()):
                raise FatalError(
                    f"line {self.rows + 1} of {self.path} is not as the job wrote it; delete the "
                    f"lines from there on to continue, or {AFRESH}"
                )
            self._count(line, entry[1], fields)

    def append(self, number: int, row: Row, fields: dict[str, Any]) -> None:
        line = json_line(_finite(self._opening(number, row) | fields)).encode()
        if os.fstat(self._file.fileno()).st_size > self._end:
            self._file.truncate(self._end)
        with fatal_os_errors(f"write {self.path}"):
            written = 0
            while written < len(line):  # Unbuffered, so that a failure leaves nothing to flush.
                written += os.write(self._file.fileno(), line[written:])
        self._count(line, row, fields)

    def _opening(self, number: int, row: Row) -> dict[str, Any]:
        opening = {"version": VERSION, "row": number, "id": row.id}
        return opening if row.problem else opening | {self._task.prompt_field: row.prompt}

    def _count(self, line: bytes, row: Row, fields: dict[str, Any]) -> None:
        self._end += len(line)
        self.rows += 1
        self.failed_rows += "error" in fields
        if _is_cut(fields):
            self.cut_rows += 1
            self.cut_formats += self._task.has_format(row)


def _is_cut(fields: dict[str, Any]) -> bool:
    """Not the empty output of a row that only scores."""
    try:
        return any(o["finish_reason"] == "length" and o["token_ids"] for o in fields["outputs"])
    except (KeyError, TypeError):  # An error's line, a score's, or one that its user has edited.
        return False


@contextlib.contextmanager
def open_output(path: Path, task: Task) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise FatalError(f"{path} is not a regular file, which a job needs in order to continue")
    is_new = not path.exists()
    with contextlib.ExitStack() as stack:
        with fatal_os_errors(f"write {path}"):
            file = stack.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FatalError(f"another job is writing {path}") from None
        except OSError:
            pass  # Some network file systems have no locks.
        output = Output(path, file, task)
        try:
            yield output
            with fatal_os_errors(f"write {path}"):
                os.fsync(file.fileno())
        finally:
            if is_new and output.is_empty:
                path.unlink()


def _parse(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _finite(value: Any) -> Any:
    """JSON has no infinity, which a log-probability or a perplexity can be."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
