"""Gives a request's format as a grammar that is known to compile, or refuses the request."""

import asyncio
from collections import OrderedDict
from weakref import WeakValueDictionary

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import bad_field
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer
from tokenloom_gateway.structured.checkers import Checkers, CheckRequest, CheckResult

_CACHED_RESULTS = 256
_Key = tuple[str, str, str, str]


class Formats:
    def __init__(self) -> None:
        self._checkers = Checkers()
        self._results: OrderedDict[_Key, CheckResult] = OrderedDict()
        self._locks: WeakValueDictionary[_Key, asyncio.Lock] = WeakValueDictionary()

    async def grammar(
        self, request: GenerateRequest, tokenizer: ModelTokenizer, caller: Caller
    ) -> str:
        """Empty if there is no format."""
        if not (field := request.WhichOneof("format")):
            return ""
        source, definition = getattr(request, field), tokenizer.vocabulary.definition
        model = tokenizer.hash, tokenizer.vocab_size, tokenizer.end_tokens, definition
        check = CheckRequest(field, source, {}, *model, limits.MAX_COMPILE_SECONDS)
        result = await self._cached_check(check, caller)
        if request.received and not result.problem:
            received = {progress.index: progress.token_ids[:] for progress in request.received}
            for tokens in received.values():
                limits.at_most("received", len(tokens), "tokens", tokenizer.context_length)
                validation.check_ids("received", tokens, tokenizer.vocab_size)
            result = await self._checkers.run(check._replace(received=received), caller)
        if result.problem:
            raise bad_field(result.field, result.problem)
        return result.grammar

    async def _cached_check(self, check: CheckRequest, caller: Caller) -> CheckResult:
        """Cached by caller, or the timing of a hit would reveal what another has sent."""
        key = caller.name, check.tokenizer_hash, check.field, check.source
        async with self._locks.setdefault(key, asyncio.Lock()):  # A burst compiles it once.
            result = self._results.pop(key, None) or await self._checkers.run(check, caller)
            self._results[key] = result
        if len(self._results) > _CACHED_RESULTS:
            self._results.popitem(last=False)
        return result
