"""The pool of checker processes, which start when first needed and again after a crash."""

import asyncio
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.runtime.errors import unavailable
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import FairSemaphore

TOOLS = "chat.tools"
# The kinds of JSON value that each argument may be. None stands for any other argument.
ArgumentKinds = Mapping[str | None, frozenset[str]]
Kinds = Mapping[str, ArgumentKinds]  # By tool.
_PROCESSES = 3
_LARGE_CHARACTERS = 16 << 10
_RESTART_SECONDS = 1.0  # A cancelled check may run for as long as a new process takes to start.
_HUNG_SECONDS = 45.0
_COMMAND = (sys.executable, "-P", "-m", "tokenloom_gateway.structured.checker")


class CallableTool(NamedTuple):
    name: str
    parameters: str
    strict: bool


@dataclass(frozen=True)
class Toolset:
    """All that decides the grammar of an answer's calls."""

    format: str
    markers: tuple[tuple[str, int], ...]  # Those of the format that are tokens.
    tools: tuple[CallableTool, ...]
    single: bool
    loose: bool = False  # Only strict tools are held to their schemas.

    @property
    def characters(self) -> int:
        return sum(len(tool.name) + len(tool.parameters) for tool in self.tools)


class CheckRequest(NamedTuple):
    field: str  # json_schema, regex or TOOLS.
    source: str | Toolset | bytes  # With `received`, a serialized Row that has its grammars.
    received: Mapping[int, list[int]]  # By output, the tokens of a stream that is resumed.
    tokenizer_hash: str
    vocab_size: int
    end_tokens: tuple[int, ...]
    definition: str  # The tokenizer's. Left empty once this process has had it.
    cpu_seconds: float


class CheckResult(NamedTuple):
    grammar: str = ""
    field: str = ""  # If it is refused: the field at fault, and what is wrong with it.
    problem: str = ""
    kinds: Kinds | None = None


class _Checker:
    def __init__(self) -> None:
        # In its own process group, so that it survives Ctrl-C while the gateway drains.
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

    def run(self, check: CheckRequest) -> CheckResult:
        if check.tokenizer_hash in self._tokenizers:
            check = check._replace(definition="")
        self._tokenizers.add(check.tokenizer_hash)
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            pickle.dump(check, self._process.stdin)
            self._process.stdin.flush()
            result: CheckResult = pickle.load(self._process.stdout)
            return result
        match -self._process.wait():
            case signal.SIGPROF:
                problem = f"it takes over {check.cpu_seconds:g} s to compile"
            case signal.SIGSEGV | signal.SIGABRT:
                problem = "it is nested too deeply, or takes too much memory, to compile"
            case _:
                status = self._process.returncode
                raise unavailable(f"the check of {check.field} ended with status {status}")
        return CheckResult("", check.field, f"cannot be used: {problem}; simplify it")


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


class Checkers:
    """Round robin over callers. Neither one caller nor large formats can take every process."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, "checker")
        self._idle: list[_Checker] = []
        self._all, self._large = FairSemaphore(_PROCESSES), FairSemaphore(1)
        self._by_caller = weakref.WeakValueDictionary[str, FairSemaphore]()
        self._abandoned: set[asyncio.Task[None]] = set()

    async def run(self, check: CheckRequest, caller: Caller) -> CheckResult:
        own = self._by_caller.setdefault(caller.name, FairSemaphore(_PROCESSES - 1))
        size = check.source.characters if isinstance(check.source, Toolset) else len(check.source)
        large = [self._large] if size > _LARGE_CHARACTERS else []
        async with AsyncExitStack() as held:
            for slots in (*large, own, self._all):
                await held.enter_async_context(slots.held(caller))
            self._idle[:] = [checker for checker in self._idle if checker.alive]
            checker = self._idle.pop() if self._idle else _Checker()
            running = asyncio.wrap_future(self._threads.submit(checker.run, check))
            try:
                await asyncio.wait([running], timeout=_HUNG_SECONDS)
            except asyncio.CancelledError:
                task = asyncio.create_task(self._abandon(checker, running, held.pop_all()))
                self._abandoned.add(task)
                task.add_done_callback(self._abandoned.discard)
                raise
            if not running.done():  # It is hung: its own limit counts only processor time.
                checker.kill()
            result = await running
            self._idle.append(checker)
            return result

    async def _abandon(
        self, checker: _Checker, running: asyncio.Future[CheckResult], held: AsyncExitStack
    ) -> None:
        async with held:
            try:
                await asyncio.wait([running], timeout=_RESTART_SECONDS)
            finally:
                if not running.done():
                    checker.kill()
            await asyncio.gather(running, return_exceptions=True)
            self._idle.append(checker)
