"""GenerationService: each call is a thin shape around the one request path."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceServicer
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_gateway import limits, validation
from tokenloom_gateway.api.exchange import Exchange
from tokenloom_gateway.catalog import Catalog
from tokenloom_gateway.generation import Generator
from tokenloom_gateway.scoring import Scorer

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
    def __init__(self, catalog: Catalog, generator: Generator, scorer: Scorer):
        self._catalog = catalog
        self._generator = generator
        self._scorer = scorer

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
            limits.at_most("requests", request.ByteSize(), "bytes", limits.MAX_CALL_TEXT_BYTES)
            ids = sum(len(item.token_ids.ids) for item in request.requests)
            limits.at_most("requests", ids, "token ids in all", limits.MAX_CALL_TOKENS)
            results = await all_of(map(result, request.requests))
            return pb.GenerateBatchResponse(results=results)

    async def Exchange(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.ExchangeRequest], context: Context
    ) -> None:
        generate = partial(self._generator.stream, caller=context.peer())
        async with _call(context):
            await Exchange(generate, context.write).run(request_iterator)

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with _call(context, request):
            return await self._scorer.score(request, context.peer())

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _call(context, request):
            limits.check_texts("texts", request.texts)
            limits.check_items("chats", request.chats)
            total = sum(chat.ByteSize() for chat in request.chats)
            limits.at_most("chats", total, "bytes in all", limits.MAX_CALL_TEXT_BYTES)
            for index, chat in enumerate(request.chats):
                validation.check_chat(f"chats[{index}]", chat)
            encoder = (await self._catalog.route(request.model)).tokenizer.encoder
            literal = request.literal_special_tokens
            items = [EncodeItem(text=t, literal_special_tokens=literal) for t in request.texts]
            rows = await encoder.encode_all(items + [EncodeItem(chat=c) for c in request.chats])
            return pb.TokenizeResponse(token_ids=[pb.TokenIds(ids=ids) for ids in rows])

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
        async with _call(context, request):
            return pb.ListModelsResponse(models=await self._catalog.models())
