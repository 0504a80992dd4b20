"""GenerationService: each call is a thin shape around the one request path."""

from collections.abc import AsyncIterator

from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceServicer
from tokenloom_gateway.admission import limits, sampling
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.api.calls import Context, call, write_all, writer
from tokenloom_gateway.api.exchange import Exchange
from tokenloom_gateway.dispatch.attempts import Group
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.generation import tokenizing
from tokenloom_gateway.generation.generator import Deltas, Generator
from tokenloom_gateway.generation.pooling import Pooler
from tokenloom_gateway.generation.scoring import Scorer


class GenerationService(GenerationServiceServicer):
    def __init__(
        self, gate: Gate, catalog: Catalog, generator: Generator, scorer: Scorer, pooler: Pooler
    ):
        self._gate = gate
        self._catalog = catalog
        self._generator = generator
        self._scorer = scorer
        self._pooler = pooler

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with call(self._gate, context) as caller:
            return await self._generator.answer(request, caller)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with call(self._gate, context) as caller:
            await write_all(self._gate, context, self._generator.stream(request, caller))

    async def GenerateBatch(
        self, request: pb.GenerateBatchRequest, context: Context
    ) -> pb.GenerateBatchResponse:
        async with call(self._gate, context, request) as caller:
            limits.check_items("requests", request.requests)
            limits.at_most("requests", request.ByteSize(), "bytes", limits.MAX_CALL_TEXT_BYTES)
            ids = sum(len(item.token_ids.ids) for item in request.requests)
            limits.at_most("requests", ids, "token ids in all", limits.MAX_CALL_TOKENS)
            results = await self._generator.answer_all(request.requests, caller)
            return pb.GenerateBatchResponse(results=results)

    async def Exchange(  # type: ignore[override]
        self, request_iterator: AsyncIterator[pb.ExchangeRequest], context: Context
    ) -> None:
        async with call(self._gate, context) as caller:
            singles = Group()  # Clients send their lists this way.

            def generate(request: pb.GenerateRequest) -> Deltas:
                group = singles if sampling.sequence_count(request) == 1 else None
                return self._generator.stream(request, caller, group=group)

            exchange = Exchange(generate, writer(self._gate, context))
            await exchange.run(request_iterator, self._gate.draining)

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with call(self._gate, context, request) as caller:
            return await self._scorer.score(request, caller)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with call(self._gate, context, request) as caller:
            return await self._pooler.embed(request, caller)

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with call(self._gate, context, request) as caller:
            return await self._pooler.rerank(request, caller)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with call(self._gate, context, request) as caller:
            return await tokenizing.tokenize(request, self._catalog, caller)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with call(self._gate, context, request) as caller:
            return await tokenizing.detokenize(request, self._catalog, caller)

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        async with call(self._gate, context, request):
            return pb.ListModelsResponse(models=await self._catalog.models())
