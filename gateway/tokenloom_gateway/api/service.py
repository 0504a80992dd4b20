"""GenerationService: each call is a thin shape around the one request path."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceServicer
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_gateway import limits, validation
from tokenloom_gateway.api.exchange import Exchange
from tokenloom_gateway.catalog import Catalog
from tokenloom_gateway.generation import Generator

Context = grpc.aio.ServicerContext[Any, Any]


@contextlib.asynccontextmanager
async def _call(context: Context, request: Message | None = None) -> AsyncIterator[None]:
    """Gives the call the status of a RequestError raised inside."""
    try:
        if request:
            validation.check_known_fields(request)
        yield
    except RequestError as error:
        await context.abort(error.code, str(error))


class GenerationService(GenerationServiceServicer):
    def __init__(self, catalog: Catalog, generator: Generator):
        self._catalog = catalog
        self._generator = generator

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with _call(context):
            return await self._generator.answer(request, context.peer())

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        deltas = self._generator.stream(request, context.peer())
        async with _call(context), contextlib.aclosing(deltas):
            async for delta in deltas:
                await context.write(delta)

    async def GenerateBatch(
        self, request: pb.GenerateBatchRequest, context: Context
    ) -> pb.GenerateBatchResponse:
        async def result(item: pb.GenerateRequest) -> pb.GenerateResult:
            try:
                return pb.GenerateResult(response=await self._generator.answer(item, caller))
            except RequestError as error:
                return pb.GenerateResult(error=error.to_proto())

        caller = context.peer()
        async with _call(context, request):
            limits.check_items("requests", request.requests)
            results = await asyncio.gather(*map(result, request.requests))
            return pb.GenerateBatchResponse(results=results)

    async def Exchange(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.ExchangeRequest], context: Context
    ) -> None:
        generate = partial(self._generator.stream, caller=context.peer())
        async with _call(context):
            await Exchange(generate, context.write).run(request_iterator)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _call(context, request):
            limits.check_texts("texts", request.texts)
            encoder = (await self._catalog.route(request.model)).tokenizer.encoder
            literal = request.literal_special_tokens
            items = [EncodeItem(text=t, literal_special_tokens=literal) for t in request.texts]
            rows = await asyncio.gather(*(encoder.encode(item, urgent=False) for item in items))
            return pb.TokenizeResponse(token_ids=[pb.TokenIds(ids=row.ids) for row in rows])

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with _call(context, request):
            limits.check_items("token_ids", request.token_ids)
            total = sum(len(row.ids) for row in request.token_ids)
            limits.at_most("token_ids", total, "ids in all", limits.MAX_CALL_TOKENS)
            tokenizer = (await self._catalog.route(request.model)).tokenizer

            def decode() -> list[str]:
                for index, row in enumerate(request.token_ids):
                    validation.check_ids(f"token_ids[{index}]", row.ids, tokenizer.vocab_size)
                return tokenizer.vocabulary.decode_all([row.ids[:] for row in request.token_ids])

            return pb.DetokenizeResponse(texts=await asyncio.to_thread(decode))

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        async with _call(context):
            return pb.ListModelsResponse(models=await self._catalog.models())
