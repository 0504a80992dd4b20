"""A process that compiles formats as a worker will, so that no worker gets one that fails.

A thread would not do: a schema can make llguidance overflow its stack or run for minutes.
"""

import contextlib
import pickle
import resource
import signal
import sys
import threading

from tokenloom.runtime.grammars import GrammarError, Grammars
from tokenloom.runtime.guiding import constraint_of
from tokenloom.runtime.matching import Matchers, allows
from tokenloom.v1.worker_pb2 import Row
from tokenloom_gateway.structured.calls import calls_grammar
from tokenloom_gateway.structured.checkers import CheckRequest, CheckResult
from tokenloom_gateway.structured.translation import regex_grammar, schema_grammar

_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # Less than any thread of a worker has.
_TRANSLATIONS = {"json_schema": schema_grammar, "regex": regex_grammar}


def run_check(check: CheckRequest, grammars: Grammars) -> CheckResult:
    try:
        match check.source:
            case bytes(row):
                return _check_received(check, Row.FromString(row), grammars)
            case str(source):
                grammar, kinds = _TRANSLATIONS[check.field](source), None
            case toolset:
                grammar, kinds = calls_grammar(toolset, grammars)
        grammars.compiled(grammar)
    except GrammarError as error:
        return CheckResult("", check.field, f"cannot be used: {error}")
    return CheckResult(grammar, kinds=kinds)


def _check_received(check: CheckRequest, row: Row, grammars: Grammars) -> CheckResult:
    constraint = constraint_of(Matchers(grammars), row)
    assert constraint
    constraint.prepare()
    for index, tokens in check.received.items():
        kept = constraint.accepted(tokens)
        if kept == len(tokens) - 1 and tokens[-1] in grammars.end_tokens:
            mask = constraint.mask(tokens[:-1])
            kept += mask is None or allows(mask, tokens[-1])
        if kept < len(tokens):
            where = f"for index {index} breaks the {check.field} at token {kept}"
            fix = "give the tokens that this request streamed"
            return CheckResult("", "received", f"{where} (id {tokens[kept]}); {fix}")
    return CheckResult()


def _indexed(check: CheckRequest) -> Grammars:
    """Indexes the vocabulary off the clock, and caches one grammar so as to stay within memory."""
    grammars = Grammars(lambda: check.definition, check.vocab_size, check.end_tokens, 1)
    with contextlib.suppress(GrammarError):
        grammars.compiled(regex_grammar("."))
    return grammars


def _serve() -> None:
    by_hash: dict[str, Grammars] = {}
    with contextlib.suppress(EOFError, BrokenPipeError):  # The gateway is gone.
        while check := pickle.load(sys.stdin.buffer):
            if check.definition:
                by_hash[check.tokenizer_hash] = _indexed(check)
            signal.setitimer(signal.ITIMER_PROF, check.cpu_seconds)  # SIGPROF kills the process.
            result = run_check(check, by_hash[check.tokenizer_hash])
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # There is a lower limit already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
