"""The life of one generation request, whichever call it came by."""

import asyncio
import contextlib
import sys
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import decoding, outputs, resuming, validation
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.catalog import Catalog, Route
from tokenloom_gateway.dispatch.attempts import Attempt, Job, StrandedError, news
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.formats.requests import Formats, check_format
from tokenloom_gateway.prompts import prompt_ids
from tokenloom_gateway.scoring import total_up
from tokenloom_gateway.telemetry import requests as records
from tokenloom_gateway.text.detokenizer import Detokenizer

Deltas = AsyncGenerator[pb.GenerateResponse, None]
OnPrompt = Callable[[Route, list[int]], None]


def _sequences(request: pb.GenerateRequest) -> int:
    return max(request.num_beams, decoding.output_count(request))


def places_for(requests: Sequence[pb.GenerateRequest], sequences: int) -> asyncio.Semaphore:
    """Lets as many of the requests run at once as stay within that many sequences."""
    return asyncio.Semaphore(sequences // max(map(_sequences, requests), default=1) or 1)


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
        open_ended: bool = False,
    ) -> Deltas:
        """Tokens that come while the reader is busy join the next delta. Closing it cancels.

        `on_prompt` is told the prompt's ids before the first delta. An `open_ended` request with
        no max_new_tokens may go on for as long as the model and its workers can.
        """
        with records.observed("generate") as record:
            validation.check_request(request)
            decoding.check_settings(request)
            check_format(request)
            resuming.check_received(request)
            job = Job(caller, validation.is_bulk(request.priority), pinned=bool(request.received))
            record.timed = not job.bulk
            self._dispatcher.check_room(1, job.bulk)
            route_to = self._catalog.route_to_resume if request.received else self._catalog.route
            with caller.holding(_sequences(request)):
                while True:
                    route = await route_to(request.model, request.fingerprint)
                    deltas = self._run(request, route, job, on_prompt, open_ended)
                    try:
                        async with contextlib.aclosing(deltas):
                            async for delta in deltas:
                                record.generated(delta)
                                yield delta
                        return
                    except StrandedError:
                        await self._catalog.wait_for_worker(route.model)

    async def answer(self, request: pb.GenerateRequest, caller: Caller) -> pb.GenerateResponse:
        whole, parts = pb.GenerateResponse(), defaultdict(list)
        async with contextlib.aclosing(self.stream(request, caller)) as deltas:
            async for delta in deltas:
                whole.MergeFrom(delta)
        for part in whole.outputs:
            parts[part.index].append(part)
        joined = [outputs.join(parts[index]) for index in sorted(parts)]
        del whole.outputs[:]
        whole.outputs.extend(joined)
        return whole

    async def answer_all(
        self, requests: Sequence[pb.GenerateRequest], caller: Caller
    ) -> list[pb.GenerateResult]:
        """A list longer than the caller's limit runs a part at a time."""
        places = places_for(requests, caller.limit)

        async def result(request: pb.GenerateRequest) -> pb.GenerateResult:
            try:
                async with places:
                    return pb.GenerateResult(response=await self.answer(request, caller))
            except RequestError as error:
                return pb.GenerateResult(error=error.to_proto())

        return await all_of(map(result, requests))

    def _longest_sequence(self, route: Route) -> int:
        workers = self._dispatcher.registry.of_fingerprint(route.fingerprint)
        cache = min((worker.hello.cache_tokens for worker in workers), default=sys.maxsize)
        return min(cache, route.tokenizer.context_length)

    async def _run(
        self,
        request: pb.GenerateRequest,
        route: Route,
        job: Job,
        on_prompt: OnPrompt | None,
        open_ended: bool,
    ) -> Deltas:
        prompt, max_new_tokens = await prompt_ids(request, route.tokenizer)
        if open_ended and not request.HasField("max_new_tokens") and request.num_beams <= 1:
            room = self._longest_sequence(route) - len(prompt)
            max_new_tokens = max(room, request.min_new_tokens, 1)
        grammar = await self._formats.grammar(request, route.tokenizer)
        if on_prompt:
            on_prompt(route, prompt)
        seed = decoding.choose_seed(request)
        rows = decoding.make_rows(request, route.tokenizer, max_new_tokens, seed, grammar)
        wake = asyncio.Event()
        attempts = [job.attempt(row, prompt, route.fingerprint, wake) for row in rows]
        before = _text_before(request, route, prompt)
        texts = [
            outputs.OutputText(Detokenizer(route.tokenizer.vocabulary, before), request.stop[:])
            for _ in range(decoding.output_count(request))
        ]
        usage = pb.Usage(prompt_tokens=len(prompt))
        delta = pb.GenerateResponse(
            seed=seed, fingerprint=route.fingerprint, request_id=job.record.id
        )
        if request.received:
            delta.outputs.extend(await _resume(request, route, attempts, texts))
            usage.generated_tokens = sum(len(progress.token_ids) for progress in request.received)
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
                delta.prompt_score.CopyFrom(total_up(prompt[1:], [report.score]))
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


def _text_before(request: pb.GenerateRequest, route: Route, prompt: list[int]) -> list[int]:
    """A chat's answer is a text of its own; any other continues its prompt."""
    if request.HasField("format"):  # Every byte that the grammar counted must show.
        return route.tokenizer.vocabulary.plain_text
    return [] if request.HasField("chat") else prompt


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
        attempt.tokens[progress.index] = progress.token_ids[:]
        text, vocab_size = texts[progress.index], route.tokenizer.vocab_size
        if rest := await resuming.catch_up(progress, text, attempt.row, vocab_size):
            missing.append(rest)
    return missing
