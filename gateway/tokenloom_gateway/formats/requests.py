"""Gives a request's format as a grammar that is known to compile, or refuses the request."""

import asyncio
from collections import OrderedDict
from weakref import WeakValueDictionary

from tokenloom.runtime.errors import invalid
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway import limits, validation
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.formats.checkers import Checkers
from tokenloom_gateway.formats.questions import Question, Verdict
from tokenloom_gateway.text.directory import ModelTokenizer

_KEPT_VERDICTS = 256
_CONFLICTS = {
    "stop": "could end the answer before it is valid",
    "stop_token_ids": "could end the answer before it is valid",
    "ignore_eos": "would go on past the end of the answer",
    "min_new_tokens": "could ask for more than a valid answer has",
    "no_repeat_ngram_size": "could ban the only valid token",
}
_OPENS = ("{", "[", '"')
_Key = tuple[str, str, str, str]


def check_format(request: GenerateRequest) -> None:
    """All that can be told without compiling."""
    if not (field := request.WhichOneof("format")):
        return
    if not (source := getattr(request, field)):
        raise invalid(f"{field} is empty; leave it absent for free text")
    limit = limits.MAX_REGEX_BYTES if field == "regex" else limits.MAX_SCHEMA_BYTES
    limits.at_most(field, len(source.encode()), "bytes", limit)
    for setting, reason in _CONFLICTS.items():
        if getattr(request, setting):
            raise invalid(f"{setting} does not work with {field}, as it {reason}; remove one")
    if request.HasField("max_new_tokens") and request.max_new_tokens == 0:
        raise invalid(f"max_new_tokens is 0, which only scores; remove {field}")


def check_prefill(request: GenerateRequest) -> None:
    """A schema holds for the new text alone, so a value that was begun would be begun again."""
    if request.HasField("json_schema") and request.chat.messages[-1].content.lstrip()[:1] in _OPENS:
        raise invalid(
            "continue_final_message does not work with json_schema when the last message begins "
            "the JSON, as the answer is a whole value of its own; remove that message"
        )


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
        if request.received and not verdict.refusal:
            received = {progress.index: progress.token_ids[:] for progress in request.received}
            for tokens in received.values():
                limits.at_most("received", len(tokens), "tokens", tokenizer.context_length)
                validation.check_ids("received", tokens, tokenizer.vocab_size)
            verdict = await self._checkers.ask(question._replace(received=received), caller)
        if verdict.refusal:
            raise invalid(verdict.refusal)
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
