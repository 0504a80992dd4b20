"""Gives a request's format as a grammar that is known to compile, or refuses the request."""

import asyncio
from collections import OrderedDict
from weakref import WeakValueDictionary

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import bad_field
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer
from tokenloom_gateway.structured.checkers import Checkers, Question, Verdict

_KEPT_VERDICTS = 256
_Key = tuple[str, str, str, str]


class Formats:
    def __init__(self) -> None:
        self._checkers = Checkers()
        self._verdicts: OrderedDict[_Key, Verdict] = OrderedDict()
        self._turns: WeakValueDictionary[_Key, asyncio.Lock] = WeakValueDictionary()

    async def grammar(
        self, request: GenerateRequest, tokenizer: ModelTokenizer, caller: Caller
    ) -> str:
        """Empty if there is no format."""
        if not (field := request.WhichOneof("format")):
            return ""
        question = Question(
            *(field, getattr(request, field), {}),
            *(tokenizer.hash, tokenizer.vocab_size, tokenizer.end_tokens),
            *(tokenizer.vocabulary.definition, limits.MAX_COMPILE_SECONDS),
        )
        verdict = await self._verdict(question, caller)
        if request.received and not verdict.problem:
            received = {progress.index: progress.token_ids[:] for progress in request.received}
            for tokens in received.values():
                limits.at_most("received", len(tokens), "tokens", tokenizer.context_length)
                validation.check_ids("received", tokens, tokenizer.vocab_size)
            verdict = await self._checkers.ask(question._replace(received=received), caller)
        if verdict.problem:
            raise bad_field(verdict.field, verdict.problem)
        return verdict.grammar

    async def _verdict(self, question: Question, caller: Caller) -> Verdict:
        """Kept for each caller apart, or its speed would tell one what another has sent."""
        key = caller.name, question.tokenizer_hash, question.field, question.source
        async with self._turns.setdefault(key, asyncio.Lock()):  # A burst compiles it once.
            verdict = self._verdicts.pop(key, None) or await self._checkers.ask(question, caller)
            self._verdicts[key] = verdict
        if len(self._verdicts) > _KEPT_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict
