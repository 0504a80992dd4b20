"""Takes an upload through its calls, blocking or with asyncio."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

from tokenloom.client.kept_status import kept_status
from tokenloom.client.results import TokenloomError, translated_errors
from tokenloom.client.transcripts import Transcription
from tokenloom.client.uploads import Upload
from tokenloom.v1.transcription_pb2 import TranscribeRequest
from tokenloom.v1.transcription_pb2_grpc import TranscriptionServiceStub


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
