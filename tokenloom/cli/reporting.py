"""Where a command's logs, progress and failure go: standard error, or the parent that ran it."""

import contextlib
import json
import logging
import sys
import threading
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from tokenloom.runtime.telemetry import logs

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class Reporter:
    """Writes to standard error, with progress bars only on a terminal."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self.child_metrics: list[str] = []  # Where this process's children serve theirs.

    def log(self, level: int, message: str, fields: logs.Fields | None = None) -> None:
        prefix = "" if level <= logging.INFO else f"{logging.getLevelName(level).lower()}: "
        self._print(f"{time.strftime('%H:%M:%S')} {prefix}{message}")

    def ready(self, address: str = "") -> None:
        """The role is warm. A person learns it from the log."""

    def metrics_at(self, address: str) -> None:
        """The role serves its metrics there. A person learns it from the log."""

    def failed(self, message: str) -> None:
        self._print(f"Error: {message}")

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        if not sys.stderr.isatty():
            return
        with self._lock:
            if done < total:
                bars = self._bars = self._bars or _start_bars()
                if task not in self._tasks:
                    self._tasks[task] = bars.add_task(task, total=None, detail="")
                bars.update(
                    self._tasks[task], completed=done, total=total if done else None, detail=detail
                )
            elif self._bars and task in self._tasks:
                self._bars.remove_task(self._tasks.pop(task))
                if not self._tasks:
                    self.close()

    def close(self) -> None:
        with self._lock:
            if self._bars:
                self._bars.stop()
            self._bars, self._tasks = None, {}

    def _print(self, line: str) -> None:
        with self._lock:
            if self._bars:
                self._bars.console.out(line, highlight=False)
            else:
                print(f"{line}\n", end="", file=sys.stderr, flush=True)  # In one write.


def _start_bars() -> "Progress":
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bars.start()
    return bars


class JsonReporter(Reporter):
    """Writes nothing to standard error but lines of JSON."""

    def log(self, level: int, message: str, fields: logs.Fields | None = None) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = {"time": now, "level": logging.getLevelName(level).lower(), "message": message}
        self._print(json.dumps({**line, **(fields or {})}))

    def failed(self, message: str) -> None:
        self.log(logging.ERROR, message)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        pass


class PipeReporter(Reporter):
    """Writes each call as a JSON line on standard output, for `children.Child` to replay."""

    def __init__(self, own_log: Reporter | None = None):
        """`own_log` is for a child that logs too much for its parent to replay."""
        super().__init__()
        self._own_log = own_log

    def _send(self, *call: Any) -> None:
        # A failure means that the parent is gone, and so this process is on its way out.
        with self._lock, contextlib.suppress(OSError):
            print(json.dumps(call), flush=True)

    def log(self, level: int, message: str, fields: logs.Fields | None = None) -> None:
        if self._own_log:
            self._own_log.log(level, message, fields)
        else:
            self._send("log", level, message)

    def metrics_at(self, address: str) -> None:
        self._send("metrics_at", address)

    def ready(self, address: str = "") -> None:
        self._send("ready", address)

    def failed(self, message: str) -> None:
        self._send("failed", message)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        self._send("progress", task, done, total)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        current().log(record.levelno, self.format(record), logs.fields_of(record))


_current = Reporter()


def current() -> Reporter:
    return _current


def start(
    log_level: str, supervised: bool, as_json: bool = False, own_log: bool = False
) -> Reporter:
    global _current
    direct = JsonReporter() if as_json else Reporter()
    _current = PipeReporter(direct if own_log else None) if supervised else direct
    # Libraries are heard only when they fail, or when debugging.
    level = logging.DEBUG if log_level == "debug" else logging.ERROR
    logging.basicConfig(level=level, format="%(message)s", handlers=[_Handler()], force=True)
    for package in ("tokenloom", "tokenloom_gateway", "tokenloom_tokenizer", "tokenloom_model"):
        logging.getLogger(package).setLevel(log_level.upper())
    if as_json or supervised:  # A crash's traceback is then one entry of the log.
        sys.excepthook = lambda *error: logging.critical("Crashed", exc_info=error)
    if not as_json and log_level == "info":  # A line for each request would drown the rest.
        logging.getLogger(logs.REQUESTS).setLevel(logging.WARNING)
    return _current
