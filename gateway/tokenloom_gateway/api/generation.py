"""GenerationService: each call is a thin shape around the one request path."""

from collections.abc import AsyncIterator
from itertools import chain

from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceServicer
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_gateway.admission import limits, sampling, validation
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.admission.slices import all_in_slices, copy_ids, in_thread
from tokenloom_gateway.api.calls import Context, call, write_all, writer
from tokenloom_gateway.api.exchange import Exchange
from tokenloom_gateway.dispatch.attempts import Group
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.generation.generator import Deltas, Generator
from tokenloom_gateway.generation.scoring import Scorer

_HELD_A_BYTE = 12  # A byte of a request may be a token, which the answer holds again.


class GenerationService(GenerationServiceServicer):
    def __init__(self, gate: Gate, catalog: Catalog, generator: Generator, scorer: Scorer):
        self._gate = gate
        self._catalog = catalog
        self._generator = generator
        self._scorer = scorer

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

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with call(self._gate, context, request) as caller:
            limits.check_texts("texts", request.texts)
            limits.check_items("chats", request.chats)
            total = sum(chat.ByteSize() for chat in request.chats)
            limits.at_most("chats", total, "bytes in all", limits.MAX_CALL_TEXT_BYTES)
            names = map("chats[{}]".format, range(len(request.chats)))
            await all_in_slices(map(validation.check_chat, names, request.chats), caller)
            encoder = (await self._catalog.route_to_any(request.model)).tokenizer.encoder
            literal = request.literal_special_tokens
            items = [EncodeItem(text=t, literal_special_tokens=literal) for t in request.texts]
            items += (EncodeItem(chat=chat) for chat in request.chats)
            with caller.holding(1), caller.keeping(request.ByteSize() * _HELD_A_BYTE):
                rows, response = await encoder.encode_all(items, caller), pb.TokenizeResponse()
                steps = (copy_ids(row.ids, response.token_ids.add().ids) for row in rows)
                await all_in_slices(chain.from_iterable(steps), caller)
            return response

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with call(self._gate, context, request) as caller:
            limits.check_items("token_ids", request.token_ids)
            total = sum(len(row.ids) for row in request.token_ids)
            limits.at_most("token_ids", total, "ids in all", limits.MAX_CALL_TOKENS)
            tokenizer = (await self._catalog.route_to_any(request.model)).tokenizer

            def decode() -> list[str]:
                for index, row in enumerate(request.token_ids):
                    validation.check_ids(f"token_ids[{index}]", row.ids, tokenizer.vocab_size)
                rows, vocabulary = [row.ids[:] for row in request.token_ids], tokenizer.vocabulary
                size = sum(map(vocabulary.spelt_length, rows))
                limits.at_most("token_ids", size, "characters", limits.MAX_DECODED_CHARACTERS)
                return vocabulary.decode_all(rows)

            with caller.holding(1), caller.keeping(request.ByteSize() * _HELD_A_BYTE):
                return pb.DetokenizeResponse(texts=await in_thread(decode, caller))

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        async with call(self._gate, context, request):
            return pb.ListModelsResponse(models=await self._catalog.models())
