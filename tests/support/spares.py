"""Lets a forked `serve` fork its first children too, so that no worker imports torch again.

A process that has threads cannot fork safely, so the children are forked before `serve` runs, and
wait to be told their command. They are its real children, with the pipes and the session that it
asks for. A child that is restarted finds no spare left, and starts as a new program.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace


class _Spare:
    """As much of Popen as `serve` uses."""

    def __init__(self, earlier):
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_input, "wb"), os.fdopen(our_output, "rb")
        self.returncode = None
        self.pid = os.fork()
        if self.pid == 0:
            os.dup2(their_input, 0)
            os.dup2(their_output, 1)
            for spare in (*earlier, self):  # A child stops when the last copy of its input closes.
                spare.stdin.close()
                spare.stdout.close()
        os.close(their_input)
        os.close(their_output)
        if self.pid == 0:
            _await_command()

    def run(self, command, env):
        os.write(self.stdin.fileno(), json.dumps([command, env]).encode() + b"\n")
        return self

    def wait(self):
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def terminate(self):
        self._signal(signal.SIGTERM)

    def kill(self):
        self._signal(signal.SIGKILL)

    def _signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _await_command():
    from tokenloom.cli.main import main

    os.setsid()
    sys.stdin = os.fdopen(0, closefd=False)  # multiprocessing has swapped it for /dev/null.
    with open(0, "rb", buffering=0, closefd=False) as pipe:  # What follows is for the command.
        line = pipe.readline()
    if not line:
        os._exit(0)
    command, env = json.loads(line)
    os.environ.clear()
    os.environ.update(env)
    _show_as(command)
    sys.argv = command[command.index("tokenloom") :]
    main()


def _show_as(command):
    """Tests find a child by its command line, so as much as fits is written over the old one."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end = int(fields[45]), int(fields[46])  # arg_start and arg_end in proc(5).
    words = "\0".join(command).encode()[: end - start - 1]
    ctypes.memmove(start, words.ljust(end - start, b"\0"), end - start)


def fork_spares(count):
    from tokenloom.cli import children

    spares = []
    for _ in range(count):
        spares.append(_Spare(spares))

    def start(command, **options):
        if spares:
            return spares.pop().run(command, options["env"])
        return subprocess.Popen(command, **options)

    children.subprocess = SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)
