"""The life of one Score request. Each window of each text is a row with no new tokens."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tokenloom.runtime.errors import invalid
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom.v1.worker_pb2 import PromptReport, Row
from tokenloom_gateway import limits, validation
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.catalog import Catalog, Route
from tokenloom_gateway.dispatch.attempts import Job, StrandedError, news
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.prompts import start_token
from tokenloom_gateway.telemetry import requests

_ROWS_IN_FLIGHT = 128


def total_up(ids: Sequence[int], parts: Iterable[pb.TextScore]) -> pb.TextScore:
    """With no tokens, the perplexity is left at 0."""
    score = pb.TextScore(token_ids=ids)
    for part in parts:
        score.MergeFrom(part)
    if score.logprobs:
        score.logprob = math.fsum(score.logprobs)
        exponent = -score.logprob / len(score.logprobs)
        score.perplexity = math.inf if exponent > 700 else math.exp(exponent)
    return score


@dataclass(frozen=True)
class Window:
    """Positions in the context and the text together. Tokens from `first` on are scored."""

    start: int
    first: int
    end: int


def windows(context: int, text: int, size: int, stride: int) -> Iterator[Window]:
    """Each token is scored once, in the first window that holds it."""
    first = context
    start = max((context - size) // stride + 1, 0) * stride
    while first < context + text:
        end = min(start + size, context + text)
        yield Window(start, first, end)
        first, start = end, start + stride


class Scorer:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher, max_backlog: int):
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._rows_in_flight = min(_ROWS_IN_FLIGHT, max_backlog // 2 or 1)

    async def score(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
        with requests.observed("score") as record:
            response = await self._routed(request, caller)
            record.usage = response.usage
            return response

    async def _routed(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
        limits.check_text("context", request.context)
        limits.check_texts("texts", request.texts)
        job = Job(caller, validation.is_bulk(request.priority))
        job.record.timed = not job.bulk
        self._dispatcher.check_room(1, job.bulk)
        width = min(self._rows_in_flight, caller.limit)
        width = width if request.HasField("stride") else min(width, len(request.texts))
        with caller.holding(width):
            while True:
                route = await self._catalog.route(request.model, request.fingerprint)
                try:
                    return await self._score(request, route, job, width)
                except StrandedError:
                    await self._catalog.wait_for_worker(route.model)

    async def _score(
        self, request: pb.ScoreRequest, route: Route, job: Job, width: int
    ) -> pb.ScoreResponse:
        context, texts = await _encode(request, route)
        plans = _plan(request, len(context), texts, route.tokenizer.context_length)
        rows = [(text, window) for text, plan in zip(texts, plans, strict=True) for window in plan]
        reports: dict[int, PromptReport] = {}
        pending = enumerate(rows)

        async def work() -> None:
            for index, (text, window) in pending:
                from_text = text[max(window.start - len(context), 0) : window.end - len(context)]
                prompt = context[window.start :] + from_text
                row = Row(score_from=window.first - window.start)
                attempt = job.attempt(row, prompt, route.fingerprint, asyncio.Event())
                with self._dispatcher.running([attempt]):
                    while not (attempt.complete and attempt.report):
                        await news(attempt)
                reports[index] = attempt.report

        await all_of(work() for _ in range(min(width, len(rows))))
        parts = (reports[index].score for index in range(len(rows)))
        return pb.ScoreResponse(
            scores=[
                total_up(text, islice(parts, len(plan)))
                for text, plan in zip(texts, plans, strict=True)
            ],
            usage=pb.Usage(
                prompt_tokens=sum(window.end - window.start for _, window in rows),
                cached_tokens=sum(report.cached_tokens for report in reports.values()),
            ),
        )


async def _encode(request: pb.ScoreRequest, route: Route) -> tuple[list[int], list[list[int]]]:
    tokenizer = route.tokenizer
    items = [EncodeItem(text=request.context)]
    items += (EncodeItem(text=text, continues=True) for text in request.texts)
    context, *texts = await tokenizer.encoder.encode_all(items)
    validation.check_ids("context", context, tokenizer.vocab_size)
    for index, text in enumerate(texts):
        validation.check_ids(f"texts[{index}]", text, tokenizer.vocab_size)
    return context or [start_token("context", tokenizer)], texts


def _plan(
    request: pb.ScoreRequest, context: int, texts: list[list[int]], size: int
) -> list[list[Window]]:
    if not request.HasField("stride"):
        if context >= size:
            raise invalid(
                f"context has {context} tokens, which leaves no room in the model's context of "
                f"{size}; shorten it, or set stride to score in windows"
            )
        for index, text in enumerate(texts):
            if context + len(text) > size:
                raise invalid(
                    f"texts[{index}] has {len(text)} tokens, and with the {context} before it "
                    f"exceeds the model's context of {size}; set stride to score it in windows"
                )
    elif not 0 < request.stride < size:
        raise invalid(
            f"stride is {request.stride}; it must be from 1 to {size - 1}, "
            f"so that windows of {size} tokens overlap"
        )
    plans, left = [], limits.MAX_WINDOWS
    for text in texts:
        plan = list(islice(windows(context, len(text), size, request.stride or size), left + 1))
        plans.append(plan)
        if (left := left - len(plan)) < 0:
            raise invalid(
                f"texts need more windows at stride {request.stride} than the limit of "
                f"{limits.MAX_WINDOWS}; raise stride or send fewer"
            )
    return plans
