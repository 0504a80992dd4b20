"""The life of one generation request, whichever call it came by."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import decoding, fingerprints, limits, outputs, resuming, validation
from tokenloom_gateway.answer_size import AnswerSize
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.catalog import Catalog, Route
from tokenloom_gateway.dispatch.attempts import Attempt, Job, StrandedError, news
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.formats.requests import Formats, check_format
from tokenloom_gateway.model_defaults import with_defaults
from tokenloom_gateway.prompts import Prompt, make_prompt
from tokenloom_gateway.scoring import total_up
from tokenloom_gateway.slices import give_way
from tokenloom_gateway.telemetry import requests as records
from tokenloom_gateway.text.detokenizer import Detokenizer

T = TypeVar("T")
Deltas = AsyncGenerator[pb.GenerateResponse, None]
OnPrompt = Callable[[Route, list[int]], None]
_ROW_BYTES, _BIAS_BYTES = 8192, 48  # Of the gateway's memory.
_LIGHT_BYTES = 128 << 10
_BEGUN_AT_ONCE = 32


def _sequences(request: pb.GenerateRequest) -> int:
    return max(request.num_beams, decoding.output_count(request))


async def run_list(
    requests: Sequence[pb.GenerateRequest],
    run: Callable[[int], Awaitable[T]],
    sequences: int,
    caller: Caller,
) -> list[T]:
    """Runs each by its index, as many at once as stay within that many sequences."""
    places = asyncio.Semaphore(sequences // max(map(_sequences, requests), default=1) or 1)

    async def one(index: int) -> T:
        async with places:
            return await run(index)

    async def group(start: int) -> list[T]:
        if start:  # All of a long list at once would stall the event loop.
            await give_way(caller)
        return await all_of(map(one, range(len(requests))[start : start + _BEGUN_AT_ONCE]))

    groups = await all_of(map(group, range(0, len(requests), _BEGUN_AT_ONCE)))
    return [result for results in groups for result in results]


@dataclass(frozen=True)
class _Plan:
    """A request that is ready for its rows to be made."""

    request: pb.GenerateRequest
    route: Route
    prompt: Prompt
    grammar: str

    @cached_property
    def held_bytes(self) -> int:
        tokens = len(self.prompt.ids) + resuming.received_tokens(self.request)
        row = _ROW_BYTES + len(self.grammar) + _BIAS_BYTES * len(self.request.logit_bias)
        return tokens * limits.HELD_BYTES_A_TOKEN + row * decoding.output_count(self.request)

    @property
    def text_before(self) -> list[int]:
        """A chat's new turn is a text of its own; any other answer continues its prompt."""
        if self.request.HasField("format"):  # Every byte that the grammar counted must show.
            return self.route.tokenizer.vocabulary.plain_text
        continued = self.prompt.chat and self.prompt.chat.continued
        return [] if self.request.HasField("chat") and not continued else self.prompt.ids


class Generator:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher):
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._formats = Formats()

    async def stream(
        self,
        request: pb.GenerateRequest,
        caller: Caller,
        on_prompt: OnPrompt | None = None,
    ) -> Deltas:
        """Tokens that come while the reader is busy join the next delta. Closing it cancels.

        `on_prompt` is told the prompt's ids before any row is queued, and may refuse them.
        """
        with records.observed("generate") as record:
            validation.check_request(request)
            decoding.check_settings(request)
            check_format(request)
            resuming.check_received(request)
            fingerprint, time = fingerprints.split(request.fingerprint)
            bulk = validation.is_bulk(request.priority)
            job = Job(caller, bulk, request.cache_salt, pinned=bool(request.received))
            record.timed = not job.bulk
            self._dispatcher.check_room(job.caller, job.bulk)
            route_to = self._catalog.route_to_resume if request.received else self._catalog.route
            with caller.holding(_sequences(request)):
                while True:
                    try:
                        with caller.keeping(request.ByteSize()) as keep:
                            route = await route_to(request.model, fingerprint)
                            plan = await self._plan(request, route, job, time)
                            keep(plan.held_bytes)
                            if on_prompt:
                                on_prompt(route, plan.prompt.ids)
                            async with contextlib.aclosing(self._run(plan, job)) as deltas:
                                async for delta in deltas:
                                    record.generated(delta)
                                    yield delta
                        return
                    except StrandedError:
                        await self._catalog.wait_for_worker(route.model)

    async def answer(
        self, request: pb.GenerateRequest, caller: Caller, size: AnswerSize | None = None
    ) -> pb.GenerateResponse:
        whole, size = pb.GenerateResponse(), size or AnswerSize()
        joined: dict[int, outputs.Joined] = {}

        def count_prompt(route: Route, ids: list[int]) -> None:
            size.withdraw()  # A request that lost its workers is prepared again.
            size.add_prompt(request, len(ids) if decoding.scores_prompt(request) else 0)
            size.expect(request, decoding.output_count(request))

        async with contextlib.aclosing(self.stream(request, caller, count_prompt)) as deltas:
            async for delta in deltas:
                for part in delta.outputs:
                    size.add_output(request, len(part.token_ids))
                    if part.index not in joined:
                        joined[part.index] = outputs.Joined(whole.outputs.add())
                    joined[part.index].add(part)
                delta.ClearField("outputs")
                whole.MergeFrom(delta)
        for output in joined.values():
            output.finish()
        whole.outputs.sort(key=lambda output: output.index)
        return whole

    async def answer_all(
        self, requests: Sequence[pb.GenerateRequest], caller: Caller
    ) -> list[pb.GenerateResult]:
        """A list longer than the caller's limit runs a part at a time."""
        call = AnswerSize()

        async def result(index: int) -> pb.GenerateResult:
            size = AnswerSize(call)
            try:
                return pb.GenerateResult(response=await self.answer(requests[index], caller, size))
            except RequestError as error:
                size.withdraw()
                return pb.GenerateResult(error=error.to_proto())

        return await run_list(requests, result, caller.limit, caller)

    async def _plan(self, request: pb.GenerateRequest, route: Route, job: Job, time: str) -> _Plan:
        prompt = await make_prompt(request, route.tokenizer, job.caller, time or fingerprints.now())
        if request.received and prompt.chat and prompt.chat.time and not time:
            raise RequestError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "the chat template reads the clock, so received needs the whole fingerprint that "
                "the stream reported, with its date",
            )
        workers = [w.hello for w in self._dispatcher.registry.of_fingerprint(route.fingerprint)]
        if request.logit_bias and not all(worker.logit_bias for worker in workers):
            problem = "a model worker is of an earlier release, and would ignore logit_bias"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, problem, retry_after=1.0)
        if request.model_defaults:
            length, budget = len(prompt.ids), prompt.max_new_tokens
            longest = min([route.tokenizer.context_length, *(w.cache_tokens for w in workers)])
            if open_ended := not request.HasField("max_new_tokens"):
                budget = max(longest - length, request.min_new_tokens, 1)
            request = with_defaults(request, route.sampling_defaults, length, budget)
            resuming.check_received(request)  # It may sample now, and so need its seed.
            if open_ended:
                beams = max(prompt.max_new_tokens, request.min_new_tokens)  # Each needs the room.
                prompt = replace(prompt, max_new_tokens=beams if request.num_beams > 1 else budget)
        grammar = await self._formats.grammar(request, route.tokenizer, job.caller)
        return _Plan(request, route, prompt, grammar)

    async def _run(self, plan: _Plan, job: Job) -> Deltas:
        request, route, prompt = plan.request, plan.route, plan.prompt.ids
        if plan.held_bytes > _LIGHT_BYTES:
            await give_way(job.caller)  # A list of such requests would come here all at once.
        seed = decoding.choose_seed(request)
        rows = decoding.make_rows(
            request, route.tokenizer, plan.prompt.max_new_tokens, seed, plan.grammar
        )
        wake = asyncio.Event()
        attempts = [job.attempt(row, prompt, route.fingerprint, wake) for row in rows]
        vocabulary, before, stops = route.tokenizer.vocabulary, plan.text_before, request.stop[:]
        texts = [
            outputs.OutputText(Detokenizer(vocabulary, before), stops)
            for _ in range(decoding.output_count(request))
        ]
        usage = pb.Usage(prompt_tokens=len(prompt))
        time = plan.prompt.chat.time if plan.prompt.chat else ""
        delta = pb.GenerateResponse(
            seed=seed,
            fingerprint=fingerprints.join(route.fingerprint, time),
            request_id=job.record.id,
        )
        if request.received:
            delta.outputs.extend(await _resume(request, route, attempts, texts))
            usage.generated_tokens = resuming.received_tokens(request)
            if all(text.finished for text in texts):
                delta.usage.CopyFrom(usage)
                yield delta
                return
            if len(attempts) > 1:
                attempts = [a for a, text in zip(attempts, texts, strict=True) if not text.finished]
        with self._dispatcher.running(attempts):
            scored = bool(attempts[0].row.score_from)
            while not (report := attempts[0].report):
                await news(*attempts)
            usage.cached_tokens = min(report.cached_tokens, len(prompt))
            if scored:
                delta.prompt_score.CopyFrom(total_up(prompt[1:], report.score))
            while not all(text.finished for text in texts):
                while not any(attempt.outputs for attempt in attempts):
                    await news(*attempts)
                wake.clear()
                for attempt in attempts:
                    for output in attempt.take_outputs():
                        texts[output.index].fill(output)
                        delta.outputs.append(output)
                        usage.generated_tokens += len(output.token_ids)
                        if request.stop and output.finish_reason:
                            self._dispatcher.withdraw(attempt)
                            attempt.error = None  # Its output ended before anything went wrong.
                if all(text.finished for text in texts):
                    delta.usage.CopyFrom(usage)
                yield delta
                delta = pb.GenerateResponse()
                if any(attempt.outputs for attempt in attempts):
                    await wake.wait()  # Even tokens that came during the write wait their turn.


async def _resume(
    request: pb.GenerateRequest,
    route: Route,
    attempts: list[Attempt],
    texts: list[outputs.OutputText],
) -> list[pb.Output]:
    """Returns the text that the received tokens make and the caller lacks."""
    missing = []
    attempts[0].row.score_from = 0  # The prompt's score came with the broken stream's first delta.
    for progress in request.received:
        attempt = attempts[0 if len(attempts) == 1 else progress.index]
        text, size, caller = texts[progress.index], route.tokenizer.vocab_size, attempt.job.caller
        if rest := await resuming.catch_up(progress, text, attempt.row, size, caller):
            missing.append(rest)
        attempt.tokens[progress.index] = progress.token_ids[:]
    return missing
