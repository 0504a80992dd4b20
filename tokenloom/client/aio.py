"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, Self, Unpack, overload

import grpc

from tokenloom.client import requests, results
from tokenloom.client.requests import Deadline, GenerateOptions, Prompt, Prompts
from tokenloom.client.results import Generation, Model, translated_errors
from tokenloom.client.window import Window
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub


class AsyncClient:
    """`Client` for asyncio, with the same calls. Make it inside the loop that will use it."""

    def __init__(self, address: str = requests.DEFAULT_ADDRESS, *, model: str = ""):
        self._model = model
        self._channel = grpc.aio.insecure_channel(address, options=requests.CHANNEL_OPTIONS)
        self._stub = GenerationServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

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
    ) -> Generation | list[Generation]:
        single = requests.is_single(prompt)
        messages = requests.generate_requests([prompt] if single else prompt, options, self._model)
        deadline = Deadline(timeout)
        answers: list[Generation] = []
        with translated_errors():
            if single:
                answer = await self._stub.Generate(messages[0], timeout=timeout)
                return results.read_generation(answer)
            for call in requests.batch_calls(messages):
                response = await self._stub.GenerateBatch(call, timeout=deadline.left())
                answers += results.read_batch(response, len(answers), raise_errors)
        return answers

    async def stream(
        self,
        prompt: Prompt | Prompts,
        *,
        timeout: float | None = None,
        raise_errors: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> AsyncGenerator[Generation, None]:
        single = requests.is_single(prompt)
        messages = requests.generate_requests([prompt] if single else prompt, options, self._model)
        outbox: asyncio.Queue[pb.ExchangeRequest | None] = asyncio.Queue()

        async def sent() -> AsyncIterator[pb.ExchangeRequest]:
            while message := await outbox.get():
                yield message

        call: Any
        read: Any = results.read_generation
        if single:
            call = self._stub.GenerateStream(messages[0], timeout=timeout)
        else:
            read = Window(messages, outbox.put_nowait, raise_errors).receive
            call = self._stub.Exchange(sent(), timeout=timeout)
        try:
            with translated_errors():
                async for response in call:
                    if delta := read(response):
                        yield delta
        finally:
            call.cancel()
            outbox.put_nowait(None)

    @overload
    async def tokenize(
        self,
        text: str,
        *,
        model: str = "",
        literal_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> list[int]: ...
    @overload
    async def tokenize(
        self,
        text: list[str] | tuple[str, ...],
        *,
        model: str = "",
        literal_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> list[list[int]]: ...
    async def tokenize(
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
                response = await self._stub.Tokenize(call, timeout=deadline.left())
                rows += (list(row.ids) for row in response.token_ids)
        return rows[0] if single else rows

    @overload
    async def detokenize(
        self, ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str: ...
    @overload
    async def detokenize(
        self, ids: Sequence[Sequence[int]], *, model: str = "", timeout: float | None = None
    ) -> list[str]: ...
    async def detokenize(
        self, ids: Any, *, model: str = "", timeout: float | None = None
    ) -> str | list[str]:
        single = requests.is_single(ids) or not ids
        deadline = Deadline(timeout)
        texts: list[str] = []
        with translated_errors():
            for call in requests.detokenize_calls([ids] if single else ids, model or self._model):
                texts += (await self._stub.Detokenize(call, timeout=deadline.left())).texts
        return texts[0] if single else texts

    async def list_models(self, *, timeout: float | None = None) -> list[Model]:
        with translated_errors():
            response = await self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout)
        return results.read_models(response)
