"""The life of one generation request, whichever call it came by."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeVar

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import sampling, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.limits import AnswerSize
from tokenloom_gateway.admission.slices import give_way
from tokenloom_gateway.dispatch import fingerprints
from tokenloom_gateway.dispatch.attempts import Attempt, Group, Job, StrandedError, next_change
from tokenloom_gateway.dispatch.catalog import Catalog, Route
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.generation import outputs, resuming
from tokenloom_gateway.generation.planning import Plan, Planner
from tokenloom_gateway.generation.rows import choose_seed, make_rows
from tokenloom_gateway.generation.scoring import total_up
from tokenloom_gateway.telemetry import requests as records

Deltas = AsyncGenerator[pb.GenerateResponse, None]
OnPrompt = Callable[[Route, list[int]], None]
_LIGHT_BYTES = 48 << 10
T = TypeVar("T")
_BEGUN_AT_ONCE = 32


class Generator:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher):
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._planner = Planner(dispatcher.registry)

    async def stream(
        self,
        request: pb.GenerateRequest,
        caller: Caller,
        on_prompt: OnPrompt | None = None,
        group: Group | None = None,
    ) -> Deltas:
        """Tokens that come while the reader is busy join the next delta. Closing it cancels.

        `on_prompt` is told the prompt's ids before any row is queued, and may refuse them.
        """
        with records.observed("generate") as record:
            validation.check_request(request)
            time = fingerprints.split(request.fingerprint).time
            bulk = validation.is_bulk(request.priority)
            job = Job(caller, bulk, request.cache_salt, group or Group())
            job.pinned = bool(request.received)
            record.timed = not job.bulk
            self._dispatcher.check_room(job.caller, job.bulk)
            route_to = self._catalog.route_to_resume if request.received else self._catalog.route
            with caller.holding(sampling.sequence_count(request)):
                while True:
                    try:
                        with caller.keeping(request.ByteSize()) as keep:
                            route = await route_to(request.model, request.fingerprint, job.needs)
                            plan = await self._planner.plan(request, route, job, time)
                            keep(plan.held_bytes)
                            if on_prompt:
                                on_prompt(route, plan.prompt.ids)
                            async with contextlib.aclosing(self._run(plan, job)) as deltas:
                                async for delta in deltas:
                                    yield delta
                        return
                    except StrandedError:
                        await self._catalog.wait_for_worker(route.model)

    async def answer(
        self,
        request: pb.GenerateRequest,
        caller: Caller,
        size: AnswerSize | None = None,
        group: Group | None = None,
    ) -> pb.GenerateResponse:
        whole, size = pb.GenerateResponse(), size or AnswerSize()
        joined = defaultdict[int, outputs.Joined](lambda: outputs.Joined(whole.outputs.add()))

        def count_prompt(route: Route, ids: list[int]) -> None:
            size.withdraw()  # A request that lost its workers is prepared again.
            size.add_prompt(request, len(ids) if sampling.scores_prompt(request) else 0)
            size.expect(request, sampling.output_count(request))

        async with contextlib.aclosing(self.stream(request, caller, count_prompt, group)) as deltas:
            async for delta in deltas:
                for part in delta.outputs:
                    size.add_output(request, len(part.token_ids))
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
        call, group = AnswerSize(), Group()

        async def result(index: int) -> pb.GenerateResult:
            size = AnswerSize(call)
            try:
                response = await self.answer(requests[index], caller, size, group)
                return pb.GenerateResult(response=response)
            except RequestError as error:
                size.withdraw()
                return pb.GenerateResult(error=error.to_proto())

        return await run_list(requests, result, caller.limit, caller)

    async def _run(self, plan: Plan, job: Job) -> Deltas:
        request, route, prompt = plan.request, plan.route, plan.prompt.ids
        if plan.held_bytes > _LIGHT_BYTES:
            await give_way(job.caller)  # A list of such requests would come here all at once.
        seed = choose_seed(request)
        rows = make_rows(request, route.tokenizer, plan.prompt.max_new_tokens, seed, plan.bounds)
        wake, job.siblings = asyncio.Event(), len(rows) > 1
        job.adapter = route.adapter
        attempts = [job.attempt(row, prompt, route.fingerprint, wake) for row in rows]
        texts = [plan.new_text(seed, index) for index in range(sampling.output_count(request))]
        usage = pb.Usage(prompt_tokens=len(prompt))
        delta = pb.GenerateResponse(
            seed=seed, fingerprint=plan.fingerprint, request_id=job.record.id
        )
        if request.received:
            delta.outputs.extend(await _resume(request, route, attempts, texts))
            for output in filter(lambda output: output.finish_reason, delta.outputs):
                job.record.finished(output)
            if all(text.finished for text in texts):
                _add_usage(delta, usage, texts, job)
                yield delta
                return
            if len(attempts) > 1:
                attempts = [a for a, text in zip(attempts, texts, strict=True) if not text.finished]
        with self._dispatcher.running(attempts):
            scored = bool(attempts[0].row.score_from)
            while not (report := attempts[0].report):
                await next_change(*attempts)
            usage.cached_tokens = min(report.cached_tokens, len(prompt))
            if scored:
                delta.prompt_score.CopyFrom(total_up(prompt[1:], report.score))
            unfinished = {index for index, text in enumerate(texts) if not text.finished}
            while True:
                wake.clear()
                taken, tokens = False, 0
                for attempt in attempts:
                    for output in attempt.take_outputs():
                        text = texts[output.index]
                        taken, tokens = True, max(tokens, text.fill(output))
                        delta.outputs.append(output)
                        if text.finished:
                            job.record.finished(output)
                            unfinished.discard(output.index)
                            if request.stop:
                                self._dispatcher.withdraw(attempt)
                                attempt.error = None  # Its output ended before anything went wrong.
                if tokens:
                    job.record.generated(tokens)
                if not unfinished:
                    _add_usage(delta, usage, texts, job)
                    yield delta
                    return
                if taken:
                    yield delta
                    delta = pb.GenerateResponse()
                # Even tokens that came during the write wait their turn.
                for attempt in attempts:
                    if attempt.error and not any(each.outputs for each in attempts):
                        raise attempt.error
                await wake.wait()


def _add_usage(
    last: pb.GenerateResponse, usage: pb.Usage, texts: list[outputs.OutputText], job: Job
) -> None:
    usage.generated_tokens = sum(text.tokens for text in texts)
    usage.reasoning_tokens = sum(text.reasoning_tokens for text in texts)
    last.usage.CopyFrom(usage)
    job.record.usage = usage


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


async def run_list(
    requests: Sequence[pb.GenerateRequest],
    run: Callable[[int], Awaitable[T]],
    sequences: int,
    caller: Caller,
) -> list[T]:
    """Runs each by its index, as many at once as stay within that many sequences."""
    widest = max(map(sampling.sequence_count, requests), default=1)
    places = asyncio.Semaphore(sequences // widest or 1)

    async def one(index: int) -> T:
        async with places:
            if index >= _BEGUN_AT_ONCE:  # All of a long list at once would stall the event loop.
                await give_way(caller)
            return await run(index)

    return await all_of(map(one, range(len(requests))))
