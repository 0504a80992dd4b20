"""The blocking client."""

import queue
from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack, overload

import grpc

from tokenloom.client import requests, results
from tokenloom.client.requests import Deadline, GenerateOptions, Prompt, Prompts
from tokenloom.client.results import Generation, Model, translated_errors
from tokenloom.client.window import Window
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub


class Client:
    """A connection to a gateway, safe to share between threads. Failures raise TokenloomError.

    `model` is used by every call that names none. A `timeout` is in seconds, for the whole call.
    """

    def __init__(self, address: str = requests.DEFAULT_ADDRESS, *, model: str = ""):
        self._model = model
        self._channel = grpc.insecure_channel(address, options=requests.CHANNEL_OPTIONS)
        self._stub = GenerationServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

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
    ) -> Generation | list[Generation]:
        """Answers one prompt, or a list in order.

        With `raise_errors=False`, a prompt of a list that fails gets its `error` set instead.
        """
        single = requests.is_single(prompt)
        messages = requests.generate_requests([prompt] if single else prompt, options, self._model)
        deadline = Deadline(timeout)
        answers: list[Generation] = []
        with translated_errors():
            if single:
                return results.read_generation(self._stub.Generate(messages[0], timeout=timeout))
            for call in requests.batch_calls(messages):
                response = self._stub.GenerateBatch(call, timeout=deadline.left())
                answers += results.read_batch(response, len(answers), raise_errors)
        return answers

    def stream(
        self,
        prompt: Prompt | Prompts,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Generation, None, None]:
        """Yields what is new, for a list in the order that it comes. Closing it cancels."""
        single = requests.is_single(prompt)
        messages = requests.generate_requests([prompt] if single else prompt, options, self._model)
        outbox: queue.SimpleQueue[pb.ExchangeRequest | None] = queue.SimpleQueue()
        call: Any
        if single:
            call = self._stub.GenerateStream(messages[0], timeout=timeout)
            deltas = map(results.read_generation, call)
        else:
            window = Window(messages, outbox.put, raise_errors)
            call = self._stub.Exchange(iter(outbox.get, None), timeout=timeout)
            deltas = filter(None, map(window.receive, call))  # type: ignore[assignment]
        try:
            with translated_errors():
                yield from deltas
        finally:
            call.cancel()
            outbox.put(None)

    @overload
    def tokenize(
        self,
        text: str,
        *,
        model: str = "",
        literal_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> list[int]: ...
    @overload
    def tokenize(
        self,
        text: list[str] | tuple[str, ...],
        *,
        model: str = "",
        literal_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> list[list[int]]: ...
    def tokenize(
        self,
        text: Any,
        *,
        model: str = "",
        literal_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> list[int] | list[list[int]]:
        single = requests.is_single(text)
        texts = [text] if single else text
        deadline = Deadline(timeout)
        rows: list[list[int]] = []
        with translated_errors():
            for call in requests.tokenize_calls(
                texts, model or self._model, literal_special_tokens
            ):
                response = self._stub.Tokenize(call, timeout=deadline.left())
                rows += (list(row.ids) for row in response.token_ids)
        return rows[0] if single else rows

    @overload
    def detokenize(
        self, ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str: ...
    @overload
    def detokenize(
        self, ids: Sequence[Sequence[int]], *, model: str = "", timeout: float | None = None
    ) -> list[str]: ...
    def detokenize(
        self, ids: Any, *, model: str = "", timeout: float | None = None
    ) -> str | list[str]:
        single = requests.is_single(ids) or not ids
        deadline = Deadline(timeout)
        texts: list[str] = []
        with translated_errors():
            for call in requests.detokenize_calls([ids] if single else ids, model or self._model):
                texts += self._stub.Detokenize(call, timeout=deadline.left()).texts
        return texts[0] if single else texts

    def list_models(self, *, timeout: float | None = None) -> list[Model]:
        with translated_errors():
            response = self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout)
        return results.read_models(response)
