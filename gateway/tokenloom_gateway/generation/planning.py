"""Gives a validated request its prompt's token ids, its defaults and its grammar, for one model."""

from dataclasses import dataclass, replace
from functools import cached_property

from tokenloom.runtime.chat_formats import TOOL_FORMATS
from tokenloom.runtime.errors import RequestError, failed_precondition
from tokenloom.runtime.outline import Outline
from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom.v1.tokenizer_pb2 import ChatReport, EncodeItem
from tokenloom.v1.worker_pb2 import Row
from tokenloom_gateway.admission import chats, limits, sampling, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import ContextLengthError, bad_field
from tokenloom_gateway.dispatch import fingerprints
from tokenloom_gateway.dispatch.attempts import Job
from tokenloom_gateway.dispatch.catalog import Route
from tokenloom_gateway.dispatch.registry import Registry
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer
from tokenloom_gateway.generation.outlining import Outliner, binds
from tokenloom_gateway.generation.outputs import Detokenizer, OutputText
from tokenloom_gateway.generation.replies import ReplyForm, ReplyText
from tokenloom_gateway.structured.grammars import Formats

DEFAULT_NEW_TOKENS = 256
_ROW_BYTES, _BIAS_BYTES = 8192, 48  # Of the gateway's memory.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_new_tokens: int  # With the ids, it fits the context.
    chat: ChatReport | None = None


def start_token(field: str, tokenizer: ModelTokenizer) -> int:
    if tokenizer.start_token is None:
        raise bad_field(field, "is empty, and this model has no start token to begin from")
    return tokenizer.start_token


async def make_prompt(
    request: GenerateRequest, tokenizer: ModelTokenizer, caller: Caller, time: str
) -> Prompt:
    """`time` is what a chat template's clock reads. Empty: now."""
    keep, context = request.truncate_prompt_tokens or None, tokenizer.context_length
    if request.HasField("token_ids"):
        given = request.token_ids.ids
        validation.check_ids("token_ids", given, tokenizer.vocab_size)
        length = min(len(given), keep or len(given))
        budget = new_token_budget(request, length, context)
        return Prompt(given[-length:], budget)
    item = EncodeItem(keep_last=keep, limit=context)
    if request.HasField("chat"):
        item.chat.CopyFrom(chats.prompted(request))
        item.time = time or fingerprints.now()
    else:
        item.text, item.literal_special_tokens = request.text, request.literal_special_tokens
    encoded = await tokenizer.encoder.encode(item, caller)
    if encoded.full_length and not len(encoded.ids):
        raise no_room(request, encoded.described_length, context)
    validation.check_ids(request.WhichOneof("prompt") or "text", encoded.ids, tokenizer.vocab_size)
    ids = encoded.ids.tolist() or [start_token("text", tokenizer)]
    return Prompt(ids, new_token_budget(request, len(ids), context), encoded.chat)


def new_token_budget(request: GenerateRequest, prompt_tokens: int, context: int) -> int:
    left = context - prompt_tokens
    if request.HasField("max_new_tokens"):
        field, needed, budget = "max_new_tokens", request.max_new_tokens, request.max_new_tokens
    else:
        field, needed = "min_new_tokens", max(request.min_new_tokens, 1)
        budget = max(needed, min(DEFAULT_NEW_TOKENS, left))
    if needed <= left:
        return budget
    if left > 0:
        raise ContextLengthError(
            field,
            "the prompt's {} tokens plus {field} {} exceed the model's context of {}; "
            "lower {field} to {}{}",
            *(prompt_tokens, needed, context, left, _or_truncate(request, context)),
        )
    raise no_room(request, str(prompt_tokens), context)


def no_room(request: GenerateRequest, tokens: str, context: int) -> RequestError:
    return ContextLengthError(
        request.WhichOneof("prompt") or "text",
        "the prompt ({field}) has {} tokens, which leaves no room in the model's context of {}; "
        "shorten it{}",
        *(tokens, context, _or_truncate(request, context)),
    )


def _or_truncate(request: GenerateRequest, context: int) -> str:
    usual = max(request.min_new_tokens, min(DEFAULT_NEW_TOKENS, context // 4), 1)
    fits = context - (request.max_new_tokens if request.HasField("max_new_tokens") else usual)
    return f" or set truncate_prompt_tokens to {fits}" if fits > 0 else ""


@dataclass(frozen=True)
class Plan:
    """A request that is ready for its rows to be made."""

    request: GenerateRequest
    route: Route
    prompt: Prompt
    bounds: Row  # What its rows end with and keep to.
    form: ReplyForm | None  # Set: the answer may have reasoning or calls.

    @cached_property
    def held_bytes(self) -> int:
        tokens = len(self.prompt.ids) + validation.received_tokens(self.request)
        row = _ROW_BYTES + self.bounds.ByteSize() + _BIAS_BYTES * len(self.request.logit_bias)
        return tokens * limits.HELD_BYTES_A_TOKEN + row * sampling.output_count(self.request)

    @property
    def fingerprint(self) -> str:
        used = self.request.model_defaults
        defaults = fingerprints.of_defaults(self.route.sampling_defaults) if used else ""
        time = self.prompt.chat.time if self.prompt.chat else ""
        return str(fingerprints.Parts(self.route.adapter or self.route.fingerprint, defaults, time))

    def new_text(self, seed: int | None, index: int) -> OutputText:
        if self.form:
            return ReplyText(self.form, self.request.stop[:], f"{seed} {index}")
        detokenizer = Detokenizer(self.route.tokenizer.vocabulary, self._text_before)
        return OutputText(detokenizer, self.request.stop[:])

    @cached_property
    def _text_before(self) -> list[int]:
        """A chat's new turn is a text of its own; any other answer continues its prompt."""
        if self.request.HasField("format"):  # Every byte that the grammar counted must show.
            return self.route.tokenizer.vocabulary.plain_text
        continued = self.prompt.chat and self.prompt.chat.continued
        return [] if self.request.HasField("chat") and not continued else self.prompt.ids


class Planner:
    def __init__(self, registry: Registry):
        self._registry = registry
        self._formats = Formats()

    async def plan(self, request: GenerateRequest, route: Route, job: Job, time: str) -> Plan:
        prompt = await make_prompt(request, route.tokenizer, job.caller, time)
        if request.received and prompt.chat and prompt.chat.time and not time:
            raise failed_precondition(
                "the chat template reads the clock, so received needs the whole fingerprint that "
                "the stream reported, with its date"
            )
        if prompt.chat and prompt.chat.continued:
            validation.check_prefill(request)
        if request.model_defaults:
            workers = [w.hello for w in self._registry.kinds_of(route.fingerprint)]
            length, budget = len(prompt.ids), prompt.max_new_tokens
            longest = min([route.tokenizer.context_length, *(w.cache_tokens for w in workers)])
            if open_ended := not request.HasField("max_new_tokens"):
                most = route.sampling_defaults.max_new_tokens or longest
                budget = max(min(longest - length, most), request.min_new_tokens, 1)
            request = sampling.with_defaults(request, route.sampling_defaults, length, budget)
            validation.check_beam_settings(request)
            validation.check_received(request)  # It may sample now, and so need its seed.
            if open_ended:
                # Each beam needs its own room, so they keep the usual limit.
                beams = max(min(prompt.max_new_tokens, budget), request.min_new_tokens)
                prompt = replace(prompt, max_new_tokens=beams if request.num_beams > 1 else budget)
        bounds = Row(end_tokens=() if request.ignore_eos else route.tokenizer.end_tokens)
        bounds.grammar = await self._formats.grammar(request, route.tokenizer, job.caller)
        form = await self._outlined(request, prompt, bounds, route.tokenizer, job.caller)
        await self._formats.check_received(request, bounds, route.tokenizer, job.caller)
        return Plan(request, route, prompt, bounds, form)

    async def _outlined(
        self,
        request: GenerateRequest,
        prompt: Prompt,
        bounds: Row,
        tokenizer: ModelTokenizer,
        caller: Caller,
    ) -> ReplyForm | None:
        """Adds the outline to `bounds`, if a worker needs it."""
        if not (prompt.chat and prompt.max_new_tokens):
            return None
        fills_context = request.model_defaults and not request.HasField("max_new_tokens")
        most, vocabulary = None if fills_context else prompt.max_new_tokens, tokenizer.vocabulary
        outliner = Outliner(request, prompt.chat, prompt.ids, most, vocabulary)
        if not (outline := outliner.outline()):
            return None
        tools = kinds = None
        if toolset := outliner.toolset:
            calls = await self._formats.calls(toolset, tokenizer, caller)
            outline.call_grammar, kinds = calls.grammar, calls.kinds
            tools = TOOL_FORMATS[toolset.format]
        if binds(outline):
            bounds.outline.CopyFrom(outline)
        begins_text = not prompt.chat.continued
        return ReplyForm(Outline(outline), vocabulary, prompt.ids, begins_text, tools, kinds)
