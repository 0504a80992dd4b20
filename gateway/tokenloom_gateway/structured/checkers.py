"""Puts questions to checker processes, which start when first needed and again after a crash."""

import asyncio
import contextlib
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tokenloom.runtime.errors import unavailable
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import FairSemaphore

_PROCESSES = 3
_LARGE_CHARACTERS = 16 << 10
_RESTART_SECONDS = 1.0  # What a new process costs, so a check that nobody awaits gets as long.
_HUNG_SECONDS = 45.0
_COMMAND = (sys.executable, "-P", "-m", "tokenloom_gateway.structured.checker")


class Question(NamedTuple):
    field: str  # json_schema or regex.
    source: str
    received: Mapping[int, list[int]]  # By output, the tokens of a stream that is resumed.
    tokenizer_hash: str
    vocab_size: int
    end_tokens: tuple[int, ...]
    definition: str  # The tokenizer's. Left empty once this process has had it.
    cpu_seconds: float


class Verdict(NamedTuple):
    grammar: str = ""
    field: str = ""  # If it is refused: the field at fault, and what is wrong with it.
    problem: str = ""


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

    def kill(self) -> None:
        self._process.kill()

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
        return Verdict("", question.field, f"cannot be used: {problem}; simplify it")


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


class Checkers:
    """Callers take turns. No one caller, nor all large formats together, can have every process."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, "checker")
        self._idle: list[_Checker] = []
        self._all, self._large = FairSemaphore(_PROCESSES), FairSemaphore(1)
        self._own: weakref.WeakValueDictionary[str, FairSemaphore] = weakref.WeakValueDictionary()
        self._running: set[asyncio.Task[None]] = set()

    async def ask(self, question: Question, caller: Caller) -> Verdict:
        own = self._own.setdefault(caller.name, FairSemaphore(_PROCESSES - 1))
        large = [self._large] if len(question.source) > _LARGE_CHARACTERS else []
        async with contextlib.AsyncExitStack() as held:
            for places in (*large, own, self._all):
                await held.enter_async_context(places.held(caller))
            self._idle[:] = [checker for checker in self._idle if checker.alive]
            checker = self._idle.pop() if self._idle else _Checker()
            asking = asyncio.wrap_future(self._threads.submit(checker.ask, question))
            try:
                await asyncio.wait([asking], timeout=_HUNG_SECONDS)
            except asyncio.CancelledError:
                task = asyncio.create_task(self._abandon(checker, asking, held.pop_all()))
                self._running.add(task)
                task.add_done_callback(self._running.discard)
                raise
            if not asking.done():  # It uses no processor time, so its own limit will not end it.
                checker.kill()
            verdict = await asking
            self._idle.append(checker)
            return verdict

    async def _abandon(
        self, checker: _Checker, asking: asyncio.Future[Verdict], held: contextlib.AsyncExitStack
    ) -> None:
        async with held:
            try:
                await asyncio.wait([asking], timeout=_RESTART_SECONDS)
            finally:
                if not asking.done():
                    checker.kill()
            await asyncio.gather(asking, return_exceptions=True)
            self._idle.append(checker)
