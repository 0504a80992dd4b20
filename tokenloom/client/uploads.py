"""Sends a transcription's audio and reads its answer, across as many calls as it takes."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

from tokenloom.client.audio_sources import BufferedSource
from tokenloom.client.results import TokenloomError
from tokenloom.client.retries import Retries, kept_status, translated_errors
from tokenloom.client.transcripts import Transcription, read_transcription
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom.v1.transcription_pb2 import TranscribeRequest
from tokenloom.v1.transcription_pb2_grpc import TranscriptionServiceStub


class Upload:
    """A file. A new call sends it all again, and asks for what follows the last final segment."""

    method = "TranscribeUpload"

    def __init__(self, config: pb.TranscriptionConfig, retries: Retries, rewinds: bool):
        self.config = config  # At any moment, what would take the answer up from there.
        self.offset = 0  # Of the first byte that a new call sends.
        self.retries = retries
        self.done = False
        self._rewinds = rewinds
        self._has_text = False

    def receive(self, delta: pb.TranscribeResponse) -> Transcription:
        if delta.position > self.config.start:
            self.retries.progressed()
            self.config.start = delta.position
            self.config.previous_language = delta.language or self.config.previous_language
            self.config.voice_state = delta.voice_state
            self.config.fingerprint = delta.fingerprint or self.config.fingerprint
        if self._has_text:  # A new call would leave out the space before its first segment.
            delta.text = "".join(segment.text for segment in delta.segments)
        self._has_text |= bool(delta.text)
        self.done = delta.HasField("usage")
        return read_transcription(delta)

    def pause_after(self, error: TokenloomError) -> float:
        """Seconds to wait before the next call; or raises the error."""
        if not self._rewinds:
            raise error
        return self.retries.pause_after(error)


class LiveUpload(Upload):
    """Raw PCM is kept until its text is final. Any other form can start only at its header."""

    method = "TranscribeLive"

    def __init__(self, config: pb.TranscriptionConfig, retries: Retries, source: BufferedSource):
        super().__init__(config, retries, rewinds=True)
        self._source = source
        self._began = config.start

    def receive(self, delta: pb.TranscribeResponse) -> Transcription:
        if self.config.HasField("pcm"):
            pcm = self.config.pcm
            bits = int(re.sub(r"\D", "", pcm.encoding or "s16le") or 8)
            frames = max(round((delta.position - self._began) * pcm.sample_rate), 0)
            self.offset = frames * (pcm.channels or 1) * bits // 8
            self._source.forget_before(self.offset)
        else:
            self._rewinds = False
            self._source.keep_nothing()
        return super().receive(delta)


class _Sender:
    """One call's messages. If their source fails, gRPC would log it and say only UNKNOWN."""

    def __init__(self, upload: Upload):
        self._upload = upload
        self._first = TranscribeRequest(config=upload.config)
        self._offset = upload.offset
        self._call: Future[Any] = Future()
        self._failure: Exception | None = None

    def start(self, messages: Iterator[Any] | AsyncIterator[Any]) -> Any:
        call = self._upload.retries.call(self._upload.method, messages, TranscriptionServiceStub)
        self._call.set_result(call)
        return call

    def messages(self, read: Callable[[int], bytes | None]) -> Iterator[TranscribeRequest]:
        yield self._first
        try:
            while (chunk := read(self._offset)) is not None:
                yield self._message(chunk)
        except Exception as error:
            self._fail(error)

    async def messages_async(
        self, read: Callable[[int], Awaitable[bytes | None]]
    ) -> AsyncIterator[TranscribeRequest]:
        yield self._first
        try:
            while (chunk := await read(self._offset)) is not None:
                yield self._message(chunk)
        except Exception as error:
            self._fail(error)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure from None

    def _message(self, chunk: bytes) -> TranscribeRequest:
        self._offset += len(chunk)
        return TranscribeRequest(audio=chunk)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._call.result().cancel()


def send(
    upload: Upload, read: Callable[[int], bytes | None]
) -> Generator[Transcription, None, None]:
    while not upload.done:
        sender = _Sender(upload)
        call = sender.start(sender.messages(read))
        try:
            with translated_errors(upload.retries.deadline):
                yield from map(upload.receive, call)
        except TokenloomError as error:
            sender.raise_failure()
            time.sleep(0 if upload.done else upload.pause_after(error))
        finally:
            call.cancel()


async def send_async(
    upload: Upload, read: Callable[[int], Awaitable[bytes | None]]
) -> AsyncGenerator[Transcription, None]:
    while not upload.done:
        sender = _Sender(upload)
        call = sender.start(sender.messages_async(read))
        try:
            with translated_errors(upload.retries.deadline), kept_status(call):
                async for response in call:
                    yield upload.receive(response)
        except asyncio.CancelledError:
            sender.raise_failure()
            raise
        except TokenloomError as error:
            await asyncio.sleep(0 if upload.done else upload.pause_after(error))
        finally:
            call.cancel()
