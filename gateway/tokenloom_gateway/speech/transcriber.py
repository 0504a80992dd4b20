"""The life of one transcription, whichever call it came by."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TypeVar

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom.v1.transcription_pb2 import RawPcm, TranscribeResponse, TranscriptionConfig
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.limits import Allowance
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.speech import live, settings
from tokenloom_gateway.speech.audio.feed import Feed
from tokenloom_gateway.speech.audio.recording import Recorder
from tokenloom_gateway.speech.recorded import FileTranscription, Lookahead
from tokenloom_gateway.speech.runner import ClipRunner
from tokenloom_gateway.speech.transcript import Deltas, Transcript
from tokenloom_gateway.telemetry import requests

T = TypeVar("T")
Audio = bytes | AsyncIterator[bytes]  # A file, whole or in chunks.


class Transcriber:
    """Closing one of its streams cancels the work and frees the audio."""

    def __init__(self, catalog: Catalog, dispatcher: Dispatcher, recorder: Recorder, backlog: int):
        """`backlog` is how many rows may wait for a worker."""
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._open = Allowance(limits.MAX_TRANSCRIPTIONS, "transcriptions")
        self._lookahead = Lookahead(min(limits.MAX_WINDOWS_AHEAD, backlog // 4))

    async def answer(
        self, config: TranscriptionConfig, audio: Audio, caller: Caller
    ) -> TranscribeResponse:
        whole, texts = TranscribeResponse(), []
        async with contextlib.aclosing(self.stream(config, audio, caller)) as deltas:
            async for delta in deltas:
                whole.MergeFrom(delta)
                texts.append(delta.text)
        whole.text = "".join(texts)
        whole.language = whole.segments[0].language if whole.segments else whole.language
        whole.ClearField("partial")
        return whole

    async def stream(self, config: TranscriptionConfig, audio: Audio, caller: Caller) -> Deltas:
        async with (
            self._admitted(config, caller) as transcript,
            self._recorder.record(_chunks(audio), _pcm(config), caller) as recording,
        ):
            file = FileTranscription(recording, transcript, self._lookahead)
            async with contextlib.aclosing(file.deltas()) as deltas:
                async for delta in deltas:
                    yield delta

    async def live(self, config: TranscriptionConfig, audio: Audio, caller: Caller) -> Deltas:
        feed = Feed()
        async with (
            self._admitted(config, caller) as transcript,
            contextlib.aclosing(live.follow(feed, transcript)) as deltas,
        ):
            requests.current().timed = False
            with feed.filled_from(_chunks(audio), _pcm(config), config.start):
                async for delta in deltas:
                    yield delta

    @contextlib.asynccontextmanager
    async def _admitted(
        self, config: TranscriptionConfig, caller: Caller
    ) -> AsyncIterator[Transcript]:
        """Whatever can be refused without the audio is refused before it is read."""
        with requests.observed("transcribe"):
            settings.check_config(config)
            self._dispatcher.check_room(caller, bulk=False)
            with self._open.claim(caller.name, 1), caller.holding(config.num_beams or 1):
                runner = ClipRunner(self._catalog, self._dispatcher, config, caller)
                await runner.prepare()
                yield Transcript(runner, config, caller)


def _pcm(config: TranscriptionConfig) -> RawPcm | None:
    return config.pcm if config.HasField("pcm") else None


async def _chunks(audio: Audio) -> AsyncIterator[bytes]:
    if isinstance(audio, bytes):
        yield audio
        return
    while (chunk := await next_in_time(audio)) is not None:
        yield chunk


async def next_in_time(sent: AsyncIterator[T]) -> T | None:
    """A caller that has stopped sending must not keep its place and its disk for ever."""
    try:
        async with asyncio.timeout(limits.MAX_AUDIO_GAP_SECONDS):
            return await anext(sent, None)
    except TimeoutError:
        problem = f"the caller has sent nothing for {limits.MAX_AUDIO_GAP_SECONDS} s"
        raise RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, problem) from None
