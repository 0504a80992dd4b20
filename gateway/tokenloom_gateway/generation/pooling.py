"""The life of one Embed or Rerank request. Each text, or each pair, is a row with no new tokens."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenloom.runtime.errors import quoted
from tokenloom.runtime.padding import Ids
from tokenloom.runtime.pooling_config import EMBED, RERANK
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.tokenizer_pb2 import EncodeItem, PooledText, PoolingControls
from tokenloom.v1.worker_pb2 import Pooling, Row
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import ContextLengthError, bad_field
from tokenloom_gateway.admission.slices import give_way
from tokenloom_gateway.dispatch.attempts import Job, StrandedError
from tokenloom_gateway.dispatch.catalog import Catalog, Route
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.encoding import Encoded
from tokenloom_gateway.telemetry import requests

Request = pb.EmbedRequest | pb.RerankRequest
_ROWS_IN_FLIGHT = 128
_HELD_A_BYTE, _HELD_A_VALUE = 8, 12
_LIGHT_TOKENS = 2048


@dataclass
class _Text:
    ids: Ids
    truncated: bool
    second_from: int = 0
    vector: bytes = b""
    cached_tokens: int = 0

    @property
    def values(self) -> "array[float]":
        return array("f", self.vector)


class Pooler:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher, max_backlog: int):
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._rows_in_flight = min(_ROWS_IN_FLIGHT, max_backlog // 2 or 1)

    async def embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        async def encode(route: Route, controls: PoolingControls) -> list[_Text]:
            if request.dimensions > controls.dimensions:
                problem = f"is {request.dimensions}, and the model has {controls.dimensions}"
                raise bad_field("dimensions", problem)
            if request.token_ids:
                return _given(request, route)
            own = PooledText(prompt=_prompt(request, controls), truncate=request.truncate)
            items = [EncodeItem(text=text, pooled=own) for text in request.texts]
            return await _encode(items, "texts", route, caller)

        with requests.observed(EMBED) as record:
            _check_embed(request)
            count, response = len(request.texts or request.token_ids), pb.EmbedResponse()
            for text in await self._run(request, response, count, encode, caller):
                own = response.embeddings.add(tokens=len(text.ids), truncated=text.truncated)
                own.values.extend(text.values)
                if len(response.embeddings) % _ROWS_IN_FLIGHT == 0:
                    await give_way(caller)
            record.usage = response.usage
            return response

    async def rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        async def encode(route: Route, controls: PoolingControls) -> list[_Text]:
            own = PooledText(prompt=_prompt(request, controls), truncate=request.truncate)
            own.document_tokens = request.max_document_tokens
            items = [EncodeItem(text=request.query, pooled=own) for _ in request.documents]
            for item, document in zip(items, request.documents, strict=True):
                item.pooled.document = document
            return await _encode(items, "documents", route, caller)

        with requests.observed(RERANK) as record:
            _check_texts("documents", request.documents, request.prompt + request.query)
            response = pb.RerankResponse()
            texts = await self._run(request, response, len(request.documents), encode, caller)
            best_first = sorted(enumerate(texts), key=lambda pair: -pair[1].values[0])
            for index, text in best_first[: request.top_n or None]:
                response.results.add(
                    index=index,
                    score=text.values[0],
                    tokens=len(text.ids),
                    truncated=text.truncated,
                )
            record.usage = response.usage
            return response

    async def _run(
        self,
        request: Request,
        response: pb.EmbedResponse | pb.RerankResponse,
        count: int,
        encode: Callable[[Route, PoolingControls], Awaitable[list[_Text]]],
        caller: Caller,
    ) -> list[_Text]:
        """Returns each text with its vector, and fills in what else every response has."""
        validation.check_salt(request.cache_salt)
        job = Job(caller, validation.is_bulk(request.priority), request.cache_salt)
        job.record.timed = not job.bulk
        self._dispatcher.check_room(caller, job.bulk)
        task, size = (
            (EMBED, request.dimensions) if isinstance(request, pb.EmbedRequest) else (RERANK, 0)
        )
        width = min(self._rows_in_flight, caller.limit, count)
        with caller.holding(width):
            while True:
                route = await self._catalog.route(
                    request.model, request.fingerprint, job.needs, task
                )
                controls = route.tokenizer.pooling
                assert controls
                held = (
                    request.ByteSize() * _HELD_A_BYTE + count * controls.dimensions * _HELD_A_VALUE
                )
                with caller.keeping(held):
                    texts = await encode(route, controls)
                    try:
                        await self._pool(texts, size, route, job, width)
                        break
                    except StrandedError:
                        await self._catalog.wait_for_worker(route.model)
        response.model, response.fingerprint = route.model, route.fingerprint
        response.usage.prompt_tokens = sum(len(text.ids) for text in texts)
        response.usage.cached_tokens = sum(text.cached_tokens for text in texts)
        return texts

    async def _pool(
        self, texts: list[_Text], size: int, route: Route, job: Job, width: int
    ) -> None:
        pending = iter(texts)

        async def work() -> None:
            for text in pending:
                if len(text.ids) > _LIGHT_TOKENS:
                    await give_way(job.caller)
                row = Row(pooling=Pooling(dimensions=size, second_from=text.second_from))
                prompt = text.ids.tolist()
                attempt = job.attempt(row, prompt, route.fingerprint, asyncio.Event())
                report = await self._dispatcher.finish_prompt(attempt)
                text.vector, text.cached_tokens = attempt.vector, report.cached_tokens

        await all_of(work() for _ in range(width))


def _check_embed(request: pb.EmbedRequest) -> None:
    if request.texts and request.token_ids:
        raise bad_field("token_ids", "cannot go with texts; send one or the other")
    if request.token_ids and (request.prompt_name or request.prompt):
        raise bad_field("token_ids", "are used as they are, so they cannot go with a prompt")
    _check_texts("texts", request.texts, request.prompt)
    limits.at_most("token_ids", len(request.token_ids), "items", limits.MAX_POOLED_TEXTS)
    total = sum(len(row.ids) for row in request.token_ids)
    limits.at_most("token_ids", total, "ids in all", limits.MAX_CALL_TOKENS)


def _check_texts(field: str, texts: Sequence[str], before: str) -> None:
    """What comes `before` each text is read once for each."""
    limits.at_most(field, len(texts), "items", limits.MAX_POOLED_TEXTS)
    total = sum(limits.check_text(f"{field}[{index}]", text) for index, text in enumerate(texts))
    total += len(before.encode()) * len(texts)
    unit = "bytes in all, with what comes before each" if before else "bytes in all"
    limits.at_most(field, total, unit, limits.MAX_CALL_TEXT_BYTES)


def _prompt(request: Request, controls: PoolingControls) -> str:
    if request.HasField("prompt") and request.prompt_name:
        raise bad_field("prompt_name", "cannot go with a prompt; give one or the other")
    if not request.prompt_name:
        return request.prompt if request.HasField("prompt") else controls.default_prompt
    if request.prompt_name not in controls.prompts:
        names = ", ".join(sorted(controls.prompts))
        raise bad_field("prompt_name", f"is {quoted(request.prompt_name)}; the model has: {names}")
    return controls.prompts[request.prompt_name]


def _given(request: pb.EmbedRequest, route: Route) -> list[_Text]:
    texts, most = [], route.tokenizer.context_length
    for index, row in enumerate(request.token_ids):
        ids = np.array(row.ids[: most if request.truncate else None], np.uint32)
        _check(f"token_ids[{index}]", Encoded(ids, len(ids), True, None), route)
        texts.append(_Text(ids, len(ids) < len(row.ids)))
    return texts


async def _encode(items: list[EncodeItem], field: str, route: Route, caller: Caller) -> list[_Text]:
    for item in items:
        item.limit = route.tokenizer.context_length
    texts = []
    for index, encoded in enumerate(await route.tokenizer.encoder.encode_all(items, caller)):
        _check(f"{field}[{index}]", encoded, route)
        assert encoded.pooled
        texts.append(_Text(encoded.ids, encoded.pooled.truncated, encoded.pooled.second_from))
    return texts


def _check(field: str, encoded: Encoded, route: Route) -> None:
    most = route.tokenizer.context_length
    if not encoded.full_length:
        raise bad_field(field, "has no tokens")
    if not 0 < len(encoded.ids) <= most:
        raise ContextLengthError(
            field,
            "{field} has {} tokens{}, and the model takes at most {}; shorten it or set {truncate}",
            *(encoded.described_length, " with the query" * field.startswith("documents"), most),
        )
    validation.check_ids(field, encoded.ids, route.tokenizer.vocab_size)
