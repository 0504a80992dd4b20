"""TranscriptionService: each call is a thin shape around the Transcriber."""

from collections.abc import AsyncIterator, Callable

from tokenloom.runtime.errors import invalid
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom.v1.transcription_pb2_grpc import TranscriptionServiceServicer
from tokenloom_gateway.admission import validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.api.calls import Context, call, write_all
from tokenloom_gateway.speech.transcriber import Audio, Transcriber, next_in_time
from tokenloom_gateway.speech.transcript import Deltas

Requests = AsyncIterator[pb.TranscribeRequest]


class TranscriptionService(TranscriptionServiceServicer):
    def __init__(self, gate: Gate, transcriber: Transcriber):
        self._gate = gate
        self._transcriber = transcriber

    async def Transcribe(
        self, request: pb.TranscribeRequest, context: Context
    ) -> pb.TranscribeResponse:
        async with call(self._gate, context, request) as caller:
            return await self._transcriber.answer(request.config, request.audio, caller)

    async def TranscribeStream(self, request: pb.TranscribeRequest, context: Context) -> None:  # type: ignore[override]
        async with call(self._gate, context, request) as caller:
            deltas = self._transcriber.stream(request.config, request.audio, caller)
            await write_all(self._gate, context, deltas)

    async def TranscribeUpload(self, request_iterator: Requests, context: Context) -> None:  # type: ignore[override]
        await self._converse(self._transcriber.stream, request_iterator, context)

    async def TranscribeLive(self, request_iterator: Requests, context: Context) -> None:  # type: ignore[override]
        await self._converse(self._transcriber.live, request_iterator, context)

    async def _converse(
        self,
        transcribe: Callable[[pb.TranscriptionConfig, Audio, Caller], Deltas],
        requests: Requests,
        context: Context,
    ) -> None:
        async with call(self._gate, context) as caller:
            first = await next_in_time(requests := aiter(requests)) or pb.TranscribeRequest()
            validation.check_known_fields(first)
            deltas = transcribe(first.config, _audio(first, requests), caller)
            await write_all(self._gate, context, deltas)


async def _audio(first: pb.TranscribeRequest, rest: Requests) -> AsyncIterator[bytes]:
    yield first.audio
    async for request in rest:
        validation.check_known_fields(request)
        if request.HasField("config"):
            raise invalid("config is set on a later message; only the first may have it")
        yield request.audio
