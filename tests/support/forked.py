"""Real `tokenloom` processes that start at once, forked from one that has imported torch."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from functools import partial

import psutil

from tests.support.processes import Deployment, environment, wait_until
from tests.support.spares import fork_spares

# An exit status can be read only once, and starting a process reads those of all the others.
_STATUSES = threading.Lock()
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def _run(arguments, variables, log, prepare):
    from tokenloom.cli.main import main

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = ["tokenloom", *arguments]
    if prepare:
        prepare()
    main()


class Forked(psutil.Process):
    def __init__(self, *arguments, env=None, prepare=None):
        """`prepare` is called in the new process first, and so must pickle."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed on exit)
        details = [*map(str, arguments)], environment(**env or {}), self._log.name, prepare
        self._handle = _CONTEXT.Process(target=_run, args=details, daemon=True)
        with _STATUSES:
            self._handle.start()
        super().__init__(self._handle.pid)

    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def poll(self):
        with _STATUSES:
            return self._handle.exitcode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.poll()

    def wait_until(self, condition):
        def holds():
            assert self.poll() is None, self.output()
            return condition()

        return wait_until(holds)

    def wait_for(self, words, times=1):
        self.wait_until(lambda: self.output().count(words) >= times)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._log.closed:
            return
        if self.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.kill()
        self.wait()
        if (output := self.output()) and "PYTEST_CURRENT_TEST" in os.environ:
            print(f"--- process {self.pid}\n{output[-4000:]}")  # Shown if the test fails.
        self._log.close()


class ForkedDeployment(Deployment):
    """Its servers are forked. A command that runs to an end is still a new program."""

    def start(self, command, *flags):
        if command in ("gateway", "tokenizer", "worker"):
            return self.enter_context(Forked(command, *flags))
        if command != "serve":
            return super().start(command, *flags)
        workers = sum(str(flag).partition("=")[0] == "--model" for flag in flags) or 1
        server = Forked(command, *flags, prepare=partial(fork_spares, workers + 1))
        self.enter_context(server)
        self.callback(_kill_children, server)
        return server


def _kill_children(server):
    """One that a test has left suspended would never notice that `serve` has gone."""
    if server.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            server.suspend()  # Or it would restart them.
            for child in server.children():
                child.kill()
