"""Puts questions to checker processes, which start when first needed and again after a crash."""

import asyncio
import contextlib
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from tokenloom.runtime.errors import unavailable
from tokenloom_gateway.formats.questions import Question, Verdict

_PROCESSES = 2  # So that one slow format does not hold up the checks of others.
_COMMAND = (sys.executable, "-P", "-m", "tokenloom_gateway.formats.checker")


class _Checker:
    def __init__(self) -> None:
        # In a session of its own, it outlasts a Ctrl-C while the gateway drains.
        self._process = subprocess.Popen(
            _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._tokenizers: set[str] = set()
        weakref.finalize(self, _end, self._process)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: Question) -> Verdict:
        if question.tokenizer_hash in self._tokenizers:
            question = question._replace(definition="")
        self._tokenizers.add(question.tokenizer_hash)
        assert self._process.stdin
        assert self._process.stdout
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(question, self._process.stdin)
            self._process.stdin.flush()
            verdict: Verdict = pickle.load(self._process.stdout)
            return verdict
        match -self._process.wait():
            case signal.SIGPROF:
                problem = f"it takes over {question.cpu_seconds:g} s to compile"
            case signal.SIGSEGV | signal.SIGABRT:
                problem = "it is nested too deeply, or takes too much memory, to compile"
            case _:
                status = self._process.returncode
                raise unavailable(f"the check of {question.field} ended with status {status}")
        return Verdict(refusal=f"{question.field} cannot be used: {problem}; simplify it")


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


class Checkers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, "checker")
        self._idle: list[_Checker] = []
        self._taking = threading.Lock()

    async def ask(self, question: Question) -> Verdict:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._ask, question)

    def _ask(self, question: Question) -> Verdict:
        with self._taking:
            self._idle[:] = [checker for checker in self._idle if checker.alive]
            checker = self._idle.pop() if self._idle else _Checker()
        verdict = checker.ask(question)
        with self._taking:
            self._idle.append(checker)
        return verdict
