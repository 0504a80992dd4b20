"""The tokenizer worker's gRPC server, with its metrics and spans."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from tokenloom.runtime import rpc
from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom.runtime.health import Health
from tokenloom.runtime.pooling_config import Pooling
from tokenloom.runtime.resources import release_freed_memory
from tokenloom.runtime.telemetry import tracing
from tokenloom.runtime.telemetry.metrics import MODEL, Counter, Histogram
from tokenloom.runtime.trust import ANYONE, Trust
from tokenloom.v1 import tokenizer_pb2 as pb
from tokenloom.v1 import tokenizer_pb2_grpc
from tokenloom_tokenizer.encoder import Encoder

Context = grpc.aio.ServicerContext[Any, Any]
# A gateway looks the name up again only when a connection ends, and so finds new replicas.
_OPTIONS = rpc.recycling(30)
_DRAIN_SECONDS = 2.0  # A gateway sends a call that takes longer to another replica.
_LARGE_BYTES = 320 << 10  # Text takes 100 times its size to tokenize, so these go one at a time.
_TEXTS = Counter("tokenized_texts_total", "Texts and chats encoded.", MODEL)
_SECONDS = Histogram("tokenize_batch_seconds", "The time to encode one batch.", MODEL)


def _speech_controls(tokens: SpeechTokens | None) -> pb.SpeechControls | None:
    names = pb.SpeechControls.DESCRIPTOR.fields_by_name
    return pb.SpeechControls(**{name: getattr(tokens, name) for name in names}) if tokens else None


def _pooling_controls(pooling: Pooling | None) -> pb.PoolingControls | None:
    names = pb.PoolingControls.DESCRIPTOR.fields_by_name
    return pb.PoolingControls(**{n: getattr(pooling, n) for n in names}) if pooling else None


class TokenizerService(tokenizer_pb2_grpc.TokenizerServiceServicer):
    def __init__(
        self,
        encoders: Mapping[str, Encoder],
        previous: Mapping[str, Encoder],
        adapters: Mapping[str, str],
    ):
        """`previous` are not listed, and serve only the workers that still have them."""
        self._adapters = adapters
        self._hashes = {name: encoder.card.tokenizer_hash for name, encoder in encoders.items()}
        # Models that share a tokenizer are counted under the first of their names.
        every = [*encoders.items(), *previous.items()][::-1]
        self._encoders = {encoder.card.tokenizer_hash: encoder for _, encoder in every}
        self._models = {encoder.card.tokenizer_hash: name for name, encoder in every}
        self._large = ThreadPoolExecutor(1, "large-texts")
        for name in self._models.values():
            _TEXTS.add(0, name)
            _SECONDS.observe(0, name, times=0)

    async def _encoder(self, tokenizer_hash: str, context: Context) -> Encoder:
        if tokenizer_hash not in self._encoders:
            await context.abort(
                grpc.StatusCode.NOT_FOUND,
                f"it has no tokenizer with hash {tokenizer_hash[:32]}; "
                "start it with the same --model as the model worker",
            )
        return self._encoders[tokenizer_hash]

    async def ListTokenizers(
        self, request: pb.ListTokenizersRequest, context: Context
    ) -> pb.ListTokenizersResponse:
        return pb.ListTokenizersResponse(
            hash_by_model=self._hashes, model_by_adapter=self._adapters
        )

    async def GetTokenizer(
        self, request: pb.GetTokenizerRequest, context: Context
    ) -> pb.GetTokenizerResponse:
        encoder = await self._encoder(request.tokenizer_hash, context)
        return pb.GetTokenizerResponse(
            definition=encoder.definition,
            context_length=encoder.card.context_length,
            vocab_size=encoder.card.vocab_size,
            start_token=encoder.card.start_token,
            end_tokens=encoder.card.end_tokens,
            speech=_speech_controls(encoder.card.speech),
            pooling=_pooling_controls(encoder.card.pooling),
        )

    async def Encode(self, request: pb.EncodeRequest, context: Context) -> pb.EncodeResponse:
        encoder = await self._encoder(request.tokenizer_hash, context)
        with _observed(self._models[request.tokenizer_hash], request.items):
            if request.ByteSize() <= _LARGE_BYTES:
                return await asyncio.to_thread(encoder.encode, request.items)
            work = self._large.submit(_encode_large, encoder, request)
            return await asyncio.wrap_future(work)  # If it has not begun, cancelling drops it.


def _encode_large(encoder: Encoder, request: pb.EncodeRequest) -> pb.EncodeResponse:
    response = encoder.encode(request.items)
    release_freed_memory()
    return response


@contextlib.asynccontextmanager
async def serving(
    encoders: Mapping[str, Encoder],
    host: str,
    port: int,
    trust: Trust = ANYONE,
    health_port: int | None = None,
    previous: Mapping[str, Encoder] | None = None,
    adapters: Mapping[str, str] | None = None,
) -> AsyncIterator[str]:
    """Serves each model's encoder for as long as the block runs, and gives the address."""
    server, port = rpc.listen(host, port, trust, _OPTIONS)
    service = TokenizerService(encoders, previous or {}, adapters or {})
    tokenizer_pb2_grpc.add_TokenizerServiceServicer_to_server(service, server)
    health = Health([pb.DESCRIPTOR.services_by_name["TokenizerService"].full_name])
    health.add_to(server)
    await health.set(ready=True)
    async with health.on_own_port(host, health_port):
        await server.start()
        try:
            yield rpc.join_address(host, port)
        finally:
            await health.set(ready=False)
            await server.stop(grace=_DRAIN_SECONDS)


@contextlib.contextmanager
def _observed(model: str, items: Sequence[pb.EncodeItem]) -> Iterator[None]:
    start = time.monotonic()
    spans = [tracing.child_span("tokenize", each) for each in {item.traceparent for item in items}]
    try:
        yield
    finally:
        _TEXTS.add(len(items), model)
        _SECONDS.observe(time.monotonic() - start, model)
        for span in spans:
            span.end({"tokenloom.batch_texts": len(items)})
