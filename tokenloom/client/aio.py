"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from typing import Any, Self, Unpack, overload

import grpc

from tokenloom.client import pooling, streams, transcripts, unary
from tokenloom.client.audio_sources import AsyncLiveSource, Audio, file_source
from tokenloom.client.chats import Chat
from tokenloom.client.gateways import BaseClient
from tokenloom.client.pooling import Embedding, Embeddings, EmbedOptions, Ranking, RerankOptions
from tokenloom.client.requests import GenerateOptions, Prompt, Prompts, Texts
from tokenloom.client.results import Generation, Model, Score, Scores, TokenloomError
from tokenloom.client.retries import Retries, kept_status, translated_errors
from tokenloom.client.transcripts import TranscribeOptions, Transcription
from tokenloom.client.unary import ScoreOptions, TokenizeOptions
from tokenloom.client.uploads import LiveUpload, Upload, send_async
from tokenloom.v1 import generation_pb2 as pb


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same calls. Make it inside the loop that will use it."""

    _library = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.gather(*self._gateways.close())

    @overload
    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generation: ...
    @overload
    async def generate(
        self,
        prompt: Prompts,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    async def generate(
        self,
        prompt: Any,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        return await self._run(unary.generate(prompt, options, self._model, raise_errors), timeout)

    async def stream(
        self,
        prompt: Prompt | Prompts,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[Generation, None]:
        retries = Retries(self._gateways, timeout)
        plan = streams.plan(prompt, options, self._model, retries, raise_errors)
        while not plan.done:
            outbox: asyncio.Queue[pb.ExchangeRequest | None] = asyncio.Queue()
            call = retries.call(plan.method, plan.begin(outbox.put_nowait, _sent(outbox)))
            try:
                with translated_errors(retries.deadline), kept_status(call):
                    async for response in call:
                        if delta := plan.receive(response):
                            yield delta
                        if plan.call_is_spent:
                            break
                pause = plan.pause
            except TokenloomError as error:
                answered = plan.done and error.prompt_index is None
                pause = 0 if answered else retries.pause_after(error)
            finally:
                call.cancel()
                outbox.put_nowait(None)
            if not plan.done:
                await asyncio.sleep(pause)

    @overload
    async def score(
        self, text: str, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Score: ...
    @overload
    async def score(
        self, text: Texts, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores: ...
    async def score(
        self, text: Any, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Any:
        return await self._run(unary.score(text, self._model, **options), timeout)

    @overload
    async def embed(
        self,
        text: str | Sequence[int],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embedding: ...
    @overload
    async def embed(
        self,
        text: Texts | Sequence[Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings: ...
    async def embed(
        self, text: Any, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> Any:
        return await self._run(pooling.embed(text, self._model, **options), timeout)

    async def rerank(
        self,
        query: str,
        documents: Texts,
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        ranking: Ranking = await self._run(
            pooling.rerank(query, documents, self._model, **options), timeout
        )
        return ranking

    @overload
    async def tokenize(
        self,
        prompt: str | Chat,
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> list[int]: ...
    @overload
    async def tokenize(
        self,
        prompt: Texts | Sequence[Chat],
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> list[list[int]]: ...
    async def tokenize(
        self, prompt: Any, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> Any:
        return await self._run(unary.tokenize(prompt, self._model, **options), timeout)

    @overload
    async def detokenize(
        self, ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str: ...
    @overload
    async def detokenize(
        self, ids: Sequence[Sequence[int]], *, model: str = "", timeout: float | None = None
    ) -> list[str]: ...
    async def detokenize(self, ids: Any, *, model: str = "", timeout: float | None = None) -> Any:
        return await self._run(unary.detokenize(ids, model or self._model), timeout)

    async def transcribe(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[TranscribeOptions]
    ) -> Transcription:
        deltas = self.transcribe_stream(audio, partials=False, timeout=timeout, **options)
        return transcripts.join([delta async for delta in deltas])

    async def transcribe_stream(
        self,
        audio: Audio,
        *,
        partials: bool = True,
        timeout: float | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> AsyncGenerator[Transcription, None]:
        config = transcripts.config_from(options, self._model, partials)
        with file_source(audio) as source:
            upload = Upload(config, Retries(self._gateways, timeout), source.rewinds)
            async with contextlib.aclosing(send_async(upload, source.read_async)) as deltas:
                async for delta in deltas:
                    yield delta

    async def transcribe_live(
        self,
        chunks: AsyncIterable[bytes],
        *,
        timeout: float | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> AsyncGenerator[Transcription, None]:
        config = transcripts.config_from(options, self._model, partials=True)
        with contextlib.closing(AsyncLiveSource(chunks)) as source:
            upload = LiveUpload(config, Retries(self._gateways, timeout), source)
            async with contextlib.aclosing(send_async(upload, source.read_async)) as deltas:
                async for delta in deltas:
                    yield delta

    async def list_models(self, *, timeout: float | None = None) -> list[Model]:
        return list(await self._run(unary.list_models(), timeout))

    async def _run(self, plan: unary.Calls, timeout: float | None) -> Any:
        retries = Retries(self._gateways, timeout)
        steps, outcome = unary.steps(plan, retries), None
        while True:
            try:
                pause, message = steps.send(outcome)
            except StopIteration as end:
                return end.value
            if pause:
                await asyncio.sleep(pause)
            try:
                with translated_errors(retries.deadline):
                    outcome = await retries.call(plan.method, message)
            except TokenloomError as error:
                outcome = error


async def _sent(outbox: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while message := await outbox.get():
        yield message
