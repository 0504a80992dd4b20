"""The blocking client."""

import queue
import time
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Self, Unpack, overload

import grpc

from tokenloom.client import pooling, streams, transcripts, unary
from tokenloom.client.audio_sources import Audio, LiveSource, file_source
from tokenloom.client.chats import Chat
from tokenloom.client.gateways import BaseClient
from tokenloom.client.pooling import Embedding, Embeddings, EmbedOptions, Ranking, RerankOptions
from tokenloom.client.requests import GenerateOptions, Prompt, Prompts, Texts
from tokenloom.client.results import Generation, Model, Score, Scores, TokenloomError
from tokenloom.client.retries import Retries, translated_errors
from tokenloom.client.transcripts import TranscribeOptions, Transcription
from tokenloom.client.unary import ScoreOptions, TokenizeOptions
from tokenloom.client.uploads import LiveUpload, Upload, send
from tokenloom.v1 import generation_pb2 as pb


class Client(BaseClient):
    """A connection to a gateway, safe to share between threads. Failures raise TokenloomError.

    `model` is used by every call that names none. A `timeout` is in seconds, for the whole call.
    A call that breaks, or is refused with a hint to retry, goes on at the next address for as long
    as something gets through every `retry_timeout` seconds; a stream resumes where it was.
    """

    _library = grpc

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._gateways.close()

    @overload
    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generation: ...
    @overload
    def generate(
        self,
        prompt: Prompts,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    def generate(
        self,
        prompt: Any,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> Any:
        """Answers one prompt, or a list in order.

        With `raise_errors=False`, a prompt of a list that fails gets its `error` set instead.
        """
        return self._run(unary.generate(prompt, options, self._model, raise_errors), timeout)

    def stream(
        self,
        prompt: Prompt | Prompts,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Generation, None, None]:
        """Yields what is new, for a list in the order that it comes. Closing it cancels."""
        retries = Retries(self._gateways, timeout)
        plan = streams.plan(prompt, options, self._model, retries, raise_errors)
        while not plan.done:
            outbox: queue.SimpleQueue[pb.ExchangeRequest | None] = queue.SimpleQueue()
            call = retries.call(plan.method, plan.begin(outbox.put, iter(outbox.get, None)))
            try:
                with translated_errors(retries.deadline):
                    for response in call:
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
                outbox.put(None)
            if not plan.done:
                time.sleep(pause)

    @overload
    def score(
        self, text: str, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Score: ...
    @overload
    def score(
        self, text: Texts, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores: ...
    def score(
        self, text: Any, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Any:
        """Scores one text, or each of a list, as what follows `context`."""
        return self._run(unary.score(text, self._model, **options), timeout)

    @overload
    def embed(
        self,
        text: str | Sequence[int],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embedding: ...
    @overload
    def embed(
        self,
        text: Texts | Sequence[Sequence[int]],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings: ...
    def embed(
        self, text: Any, *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> Any:
        """The vector of one text, or of each of a list. A text may be token ids."""
        return self._run(pooling.embed(text, self._model, **options), timeout)

    def rerank(
        self,
        query: str,
        documents: Texts,
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> Ranking:
        """The documents, from the one that best answers the query to the worst."""
        ranking: Ranking = self._run(
            pooling.rerank(query, documents, self._model, **options), timeout
        )
        return ranking

    @overload
    def tokenize(
        self,
        prompt: str | Chat,
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> list[int]: ...
    @overload
    def tokenize(
        self,
        prompt: Texts | Sequence[Chat],
        *,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> list[list[int]]: ...
    def tokenize(
        self, prompt: Any, *, timeout: float | None = None, **options: Unpack[TokenizeOptions]
    ) -> Any:
        return self._run(unary.tokenize(prompt, self._model, **options), timeout)

    @overload
    def detokenize(
        self, ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str: ...
    @overload
    def detokenize(
        self, ids: Sequence[Sequence[int]], *, model: str = "", timeout: float | None = None
    ) -> list[str]: ...
    def detokenize(self, ids: Any, *, model: str = "", timeout: float | None = None) -> Any:
        return self._run(unary.detokenize(ids, model or self._model), timeout)

    def transcribe(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[TranscribeOptions]
    ) -> Transcription:
        """What is said in a file of any length: a path, its bytes, or an open binary file."""
        deltas = self.transcribe_stream(audio, partials=False, timeout=timeout, **options)
        return transcripts.join(deltas)

    def transcribe_stream(
        self,
        audio: Audio,
        *,
        partials: bool = True,
        timeout: float | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> Generator[Transcription, None, None]:
        """Yields a file's segments as they become final. Closing it cancels."""
        config = transcripts.config_from(options, self._model, partials)
        with file_source(audio) as source:
            upload = Upload(config, Retries(self._gateways, timeout), source.rewinds)
            yield from send(upload, source.read)

    def transcribe_live(
        self,
        chunks: Iterable[bytes],
        *,
        timeout: float | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> Generator[Transcription, None, None]:
        """Yields partial and final text while the chunks come. Another thread reads them."""
        config = transcripts.config_from(options, self._model, partials=True)
        source = LiveSource(chunks)
        yield from send(LiveUpload(config, Retries(self._gateways, timeout), source), source.read)

    def list_models(self, *, timeout: float | None = None) -> list[Model]:
        return list(self._run(unary.list_models(), timeout))

    def _run(self, plan: unary.Calls, timeout: float | None) -> Any:
        retries = Retries(self._gateways, timeout)
        steps, outcome = unary.steps(plan, retries), None
        while True:
            try:
                pause, message = steps.send(outcome)
            except StopIteration as end:
                return end.value
            if pause:
                time.sleep(pause)
            try:
                with translated_errors(retries.deadline):
                    outcome = retries.call(plan.method, message)
            except TokenloomError as error:
                outcome = error
