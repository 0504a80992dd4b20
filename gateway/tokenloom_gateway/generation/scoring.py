"""The life of one Score request. Each window of each text is a row with no new tokens."""

import asyncio
import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from tokenloom.runtime.errors import invalid
from tokenloom.runtime.padding import Ids
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom.v1.worker_pb2 import PromptReport, Row
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.slices import all_in_slices, copy_ids, give_way
from tokenloom_gateway.dispatch.attempts import Job, StrandedError
from tokenloom_gateway.dispatch.catalog import Catalog, Route
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.encoding import Encoded
from tokenloom_gateway.generation.planning import start_token
from tokenloom_gateway.telemetry import requests

_ROWS_IN_FLIGHT = 128
_HELD_A_BYTE = 16  # A byte of text may be a token, with its score, in the answer too.
_LIGHT_TOKENS = 2048


def total_up(ids: Sequence[int], part: pb.TextScore) -> pb.TextScore:
    score = pb.TextScore()
    for _ in _add_up(score, np.array(ids), [part]):
        pass
    return score


def _add_up(score: pb.TextScore, ids: Ids, parts: Iterable[pb.TextScore]) -> Iterator[None]:
    """Fills in the score, in short steps. With no tokens, the perplexity is left at 0."""
    yield from copy_ids(ids, score.token_ids)
    for part in parts:
        score.MergeFrom(part)
        yield
    if score.logprobs:
        score.logprob = math.fsum(score.logprobs)
        exponent = -score.logprob / len(score.logprobs)
        score.perplexity = math.inf if exponent > 700 else math.exp(exponent)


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
            limits.check_text("context", request.context)
            limits.check_texts("texts", request.texts)
            validation.check_salt(request.cache_salt)
            job = Job(caller, validation.is_bulk(request.priority), request.cache_salt)
            record.timed = not job.bulk
            self._dispatcher.check_room(caller, job.bulk)
            width = min(self._rows_in_flight, caller.limit)
            width = width if request.HasField("stride") else min(width, len(request.texts))
            with caller.holding(width), caller.keeping(request.ByteSize() * _HELD_A_BYTE):
                while True:
                    route = await self._catalog.route(request.model, request.fingerprint, job.needs)
                    try:
                        return await self._score(request, route, job, width)
                    except StrandedError:
                        await self._catalog.wait_for_worker(route.model)

    async def _score(
        self, request: pb.ScoreRequest, route: Route, job: Job, width: int
    ) -> pb.ScoreResponse:
        context, texts = await _encode(request, route, job.caller)
        plans = _plan(request, len(context), texts, route.tokenizer.context_length)
        rows = [(text, window) for text, plan in zip(texts, plans, strict=True) for window in plan]
        reports: dict[int, PromptReport] = {}
        pending, job.siblings = enumerate(rows), len(texts) > 1
        job.adapter = route.adapter

        async def work() -> None:
            for index, (text, window) in pending:
                from_text = text[max(window.start - len(context), 0) : window.end - len(context)]
                if window.end - window.start > _LIGHT_TOKENS:
                    await give_way(job.caller)
                prompt = context[window.start :].tolist() + from_text.tolist()
                row = Row(score_from=window.first - window.start)
                attempt = job.attempt(row, prompt, route.fingerprint, asyncio.Event())
                # Copied, since a part of a Step would keep all of it in memory.
                reports[index] = copy.deepcopy(await self._dispatcher.finish_prompt(attempt))

        await all_of(work() for _ in range(min(width, len(rows))))
        parts = (reports[index].score for index in range(len(rows)))
        response = pb.ScoreResponse()
        response.usage.prompt_tokens = sum(window.end - window.start for _, window in rows)
        response.usage.cached_tokens = sum(report.cached_tokens for report in reports.values())
        steps = (
            _add_up(response.scores.add(), text, islice(parts, len(plan)))
            for text, plan in zip(texts, plans, strict=True)
        )
        await all_in_slices(chain.from_iterable(steps), job.caller)
        job.record.usage = response.usage
        return response


async def _encode(request: pb.ScoreRequest, route: Route, caller: Caller) -> tuple[Ids, list[Ids]]:
    tokenizer, size = route.tokenizer, route.tokenizer.context_length
    limit = None if request.HasField("stride") else size
    items = [EncodeItem(text=request.context, limit=limit)]
    items += (EncodeItem(text=text, continues=True, limit=limit) for text in request.texts)
    context, *texts = await tokenizer.encoder.encode_all(items, caller)
    if limit:
        _check_fit(context, texts, size)
    validation.check_ids("context", context.ids, tokenizer.vocab_size)
    for index, text in enumerate(texts):
        validation.check_ids(f"texts[{index}]", text.ids, tokenizer.vocab_size)
    ids = context.ids if context.full_length else np.array([start_token("context", tokenizer)])
    return ids, [text.ids for text in texts]


def _check_fit(context: Encoded, texts: list[Encoded], size: int) -> None:
    if (before := context.full_length or 1) >= size:
        raise invalid(
            f"context has {context.described_length} tokens, which leaves no room in the model's "
            f"context of {size}; shorten it, or set stride to score in windows"
        )
    for index, text in enumerate(texts):
        if before + text.full_length > size:
            raise invalid(
                f"texts[{index}] has {text.described_length} tokens, and with the {before} before "
                f"it exceeds the model's context of {size}; set stride to score it in windows"
            )


def _plan(
    request: pb.ScoreRequest, context: int, texts: list[Ids], size: int
) -> list[list[Window]]:
    if request.HasField("stride") and not 0 < request.stride < size:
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
