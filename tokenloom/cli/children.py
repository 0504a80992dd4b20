"""Runs `tokenloom` commands as supervised child processes that cannot outlive their parent.

A child's standard input is a pipe that only the parent holds. However the parent ends, the pipe
closes, and the child stops.
"""

import asyncio
import contextlib
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

from tokenloom.cli import reporting
from tokenloom.runtime.errors import FatalError

HEARTBEAT_SECONDS = 1.0
_STOP_SECONDS = 3.0
_told: queue.SimpleQueue[str] = queue.SimpleQueue()
# Before each restart in a row. A request that kills workers uses up three before it is failed.
_PAUSES = (0.0, 0.5, 1.0, 2.0, 4.0)
_STEADY_SECONDS = 60.0  # A child that has worked for this long has all its restarts again.
_LEAST_START_SECONDS = 300.0
_TIMES_FIRST_START = 10
_TICK_SECONDS = HEARTBEAT_SECONDS / 2
_log = logging.getLogger(__name__)


def as_flags(values: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            flags += [f"--{flag}={each}" for each in value]
        elif value is not None:
            flags.append(f"--{flag}={value}")
    return flags


class Child:
    def __init__(
        self,
        title: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ):
        self.title = title
        self.identity = ""  # Once it is ready: all that decides its answers.
        self.heartbeats = 0
        self.failure = ""  # The error that it reported.
        self.ready: Future[str] = Future()  # Its address, if it has one.
        self.ended: Future[str] = Future()  # Why.
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._asked = False
        # The parent has read the TOKENLOOM_ variables, and passes on what applies as flags.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TOKENLOOM_")}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tokenloom", *arguments, "--supervised"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**inherited, **(environment or {})},
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C goes to the parent alone, which stops things in order.
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        reporter = reporting.current()
        metrics = []
        for line in self._process.stdout:
            try:
                call = json.loads(line)
            except ValueError:
                continue  # A library's stray print.
            match call:
                case ["log", level, message]:
                    reporter.log(level, message)
                case ["progress", task, done, total]:
                    reporter.progress(task, done, total)
                case ["metrics_at", address]:
                    metrics.append(address)
                    reporter.child_metrics.append(address)
                case ["ready", words]:
                    self.heartbeats += 1
                    if not self.ready.done():
                        address, _, self.identity = words.partition(" ")
                        self.ready.set_result(address)
                case ["failed", message]:
                    self.failure = message
        status = self._process.wait()
        for address in metrics:
            reporter.child_metrics.remove(address)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self.ended.set_result(self.failure or f"{self.title} {how}")
        if not self.ready.done():
            self.ready.set_exception(FatalError(self.ended.result()))

    def tell(self, line: str) -> None:
        """Sends what was not yet known when it was started. See `told_by_parent`."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `ended` says why.
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def ask_to_stop(self) -> None:
        if not self._asked:
            self._asked = True
            self._process.terminate()

    def hurry(self) -> None:
        """One that is draining hands its work over at once."""
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        self._process.kill()

    def wait_or_kill(self, seconds: float) -> None:
        try:
            self.ended.result(seconds)
        except TimeoutError:
            self.kill()
            self.ended.result()


@contextlib.contextmanager
def supervising(stop_seconds: float = _STOP_SECONDS) -> Iterator[list[Child]]:
    """Every child added to the list has ended by the time the block has."""
    children: list[Child] = []
    try:
        yield children
    finally:
        stop_all(children, stop_seconds)


def stop_all(children: Sequence[Child], seconds: float = _STOP_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    for child in children:
        child.ask_to_stop()
    for child in children:
        child.wait_or_kill(max(deadline - time.monotonic(), 0))


def report_ready(address: str = "", identity: str = "") -> None:
    """For `Child.ready` and `Child.identity`. Each further report is a heartbeat."""
    reporting.current().ready(f"{address} {identity}")


async def keep_reporting_ready(address: str, identity: str) -> None:
    while True:
        report_ready(address, identity)
        await asyncio.sleep(HEARTBEAT_SECONDS)


def told_by_parent() -> str:
    """Waits for the parent's next `tell`, after `stop_with_parent`."""
    return _told.get()


def stop_with_parent() -> None:
    def watch() -> None:
        line = b""
        while byte := os.read(sys.stdin.fileno(), 1):
            if byte == b"\n":
                _told.put(line.decode())
            line = b"" if byte == b"\n" else line + byte
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Supervisor:
    def __init__(self, start: Callable[[], Child], children: list[Child]):
        """Starts the child at once. `children` holds whichever process is the child now."""
        self._start = start
        self._children = children
        self._started_at = time.monotonic()
        self.child = start()
        children.append(self.child)

    async def keep_running(
        self,
        silence: float,
        on_ready: Callable[[Child], Awaitable[None]],
        on_lost: Callable[[], None] = lambda: None,
        at_work: Callable[[], bool] = lambda: True,
        retry_failures: bool = True,
    ) -> None:
        """Raises FatalError if the child never starts, keeps dying, or comes back changed.

        It hangs if for `silence` seconds it sends no heartbeat, or is not `at_work`. Without
        `retry_failures`, an error that it reports itself is final.
        """
        await asyncio.wrap_future(self.child.ready)
        identity, title = self.child.identity, self.child.title
        first_start = time.monotonic() - self._started_at
        start_seconds = max(_LEAST_START_SECONDS, _TIMES_FIRST_START * first_start)
        deaths = 0
        while True:
            await on_ready(self.child)
            cause, worked = await self._watch(silence, at_work)
            on_lost()
            deaths = 0 if worked >= _STEADY_SECONDS else deaths
            while cause:
                if self.child.failure and not retry_failures:
                    raise FatalError(cause)
                if deaths == len(_PAUSES):
                    raise FatalError(f"{title} keeps dying, after {deaths} restarts: {cause}")
                _log.warning("Restarting %s: %s", title, cause)
                await asyncio.sleep(_PAUSES[deaths])
                deaths += 1
                cause = await self._restart(start_seconds)
            if self.child.identity != identity:
                raise FatalError(
                    f"{title} was restarted and would give other answers than before: a model's "
                    "files or its device have changed since it first started"
                )
            _log.info("Restarted %s", title)

    async def _watch(self, silence: float, at_work: Callable[[], bool]) -> tuple[str, float]:
        """Returns, once the child has ended, why that was and for how long it had worked.

        Time is counted in ticks, so that a parent which was itself held up blames no child.
        """
        ended = asyncio.wrap_future(self.child.ended)
        heartbeats, quiet, worked = self.child.heartbeats, 0.0, 0.0
        while quiet < silence:
            await asyncio.wait([ended], timeout=_TICK_SECONDS)
            if ended.done():
                return ended.result(), worked
            quiet += _TICK_SECONDS
            if self.child.heartbeats > heartbeats and at_work():
                heartbeats, quiet, worked = self.child.heartbeats, 0.0, worked + quiet
        await self._kill()
        return f"it hung for {silence:g} s", worked

    async def _restart(self, seconds: float) -> str:
        """Returns why it failed, or nothing."""
        dead = self.child
        try:
            self.child = self._children[self._children.index(dead)] = self._start()
            async with asyncio.timeout(seconds):
                await asyncio.wrap_future(self.child.ready)
        except TimeoutError:
            await self._kill()
            return f"it was not ready after {seconds:.0f} s"
        except (FatalError, OSError) as error:
            return str(error)
        return ""

    async def _kill(self) -> None:
        self.child.kill()
        await asyncio.wrap_future(self.child.ended)
