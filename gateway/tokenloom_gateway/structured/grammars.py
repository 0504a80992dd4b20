"""Gives a request's format and tools as grammars that are known to compile, or refuses it."""

import asyncio
from collections import OrderedDict
from dataclasses import replace
from weakref import WeakValueDictionary

from tokenloom.runtime.telemetry.metrics import Counter
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.worker_pb2 import Row
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import bad_field
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer
from tokenloom_gateway.structured.checkers import (
    TOOLS,
    Checkers,
    CheckRequest,
    CheckResult,
    Toolset,
)

_CACHED_RESULTS = 256
_Key = tuple[str, str, str, str | Toolset]
_COMPILED = Counter("grammar_compilations_total", "Formats and sets of tools that were compiled.")


class Formats:
    def __init__(self) -> None:
        self._checkers = Checkers()
        self._results: OrderedDict[_Key, CheckResult] = OrderedDict()
        self._locks: WeakValueDictionary[_Key, asyncio.Lock] = WeakValueDictionary()
        _COMPILED.add(0)

    async def grammar(
        self, request: GenerateRequest, tokenizer: ModelTokenizer, caller: Caller
    ) -> str:
        """Empty if there is no format."""
        if not (field := request.WhichOneof("format")):
            return ""
        check = _check(field, getattr(request, field), tokenizer)
        return _passed(await self._cached_check(check, caller)).grammar

    async def calls(
        self, toolset: Toolset, tokenizer: ModelTokenizer, caller: Caller
    ) -> CheckResult:
        result = await self._cached_check(_check(TOOLS, toolset, tokenizer), caller)
        if result.problem and not all(tool.strict for tool in toolset.tools):
            # The schemas may have been too much together, or one may have ended the process.
            loose = _check(TOOLS, replace(toolset, loose=True), tokenizer)
            result = await self._cached_check(loose, caller)
        return _passed(result)

    async def check_received(
        self, request: GenerateRequest, row: Row, tokenizer: ModelTokenizer, caller: Caller
    ) -> None:
        """Refuses a resumed stream's tokens unless the row could have had them."""
        if not (request.received and (row.grammar or row.HasField("outline"))):
            return
        received = {progress.index: progress.token_ids[:] for progress in request.received}
        for tokens in received.values():
            limits.at_most("received", len(tokens), "tokens", tokenizer.context_length)
            validation.check_ids("received", tokens, tokenizer.vocab_size)
        field = request.WhichOneof("format") or "chat's format"
        check = _check(field, row.SerializeToString(), tokenizer)._replace(received=received)
        _passed(await self._checkers.run(check, caller))

    async def _cached_check(self, check: CheckRequest, caller: Caller) -> CheckResult:
        """Cached by caller, or the timing of a hit would reveal what another has sent."""
        assert not isinstance(check.source, bytes)
        key = caller.name, check.tokenizer_hash, check.field, check.source
        async with self._locks.setdefault(key, asyncio.Lock()):  # A burst compiles it once.
            _COMPILED.add(key not in self._results)
            result = self._results.pop(key, None) or await self._checkers.run(check, caller)
            self._results[key] = result
        if len(self._results) > _CACHED_RESULTS:
            self._results.popitem(last=False)
        return result


def _check(field: str, source: str | Toolset | bytes, tokenizer: ModelTokenizer) -> CheckRequest:
    model = tokenizer.hash, tokenizer.vocab_size, tokenizer.end_tokens
    definition = tokenizer.vocabulary.definition
    return CheckRequest(field, source, {}, *model, definition, limits.MAX_COMPILE_SECONDS)


def _passed(result: CheckResult) -> CheckResult:
    if result.problem:
        raise bad_field(result.field, result.problem)
    return result
