"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import Any, Self, Unpack, overload

import grpc

from tokenloom.client import calls, requests, results
from tokenloom.client.deadline import Deadline
from tokenloom.client.requests import Chat, GenerateOptions, Prompt, Prompts, Texts
from tokenloom.client.results import Generation, Model, Score, Scores, translated_errors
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
    ) -> Any:
        return await self._run(calls.generate(prompt, options, self._model, raise_errors), timeout)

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

        deadline = Deadline(timeout)
        call: Any
        read: Any = results.read_generation
        if single:
            call = self._stub.GenerateStream(messages[0], timeout=deadline.left)
        else:
            read = Window(messages, outbox.put_nowait, raise_errors).receive
            call = self._stub.Exchange(sent(), timeout=deadline.left)
        try:
            with translated_errors(deadline):
                async for response in call:
                    if delta := read(response):
                        yield delta
        finally:
            call.cancel()
            outbox.put_nowait(None)

    @overload
    async def score(
        self,
        text: str,
        *,
        context: str = "",
        stride: int | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Score: ...
    @overload
    async def score(
        self,
        text: Texts,
        *,
        context: str = "",
        stride: int | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Scores: ...
    async def score(
        self,
        text: Any,
        *,
        context: str = "",
        stride: int | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Any:
        return await self._run(calls.score(text, context, stride, model or self._model), timeout)

    @overload
    async def tokenize(
        self,
        prompt: str | Chat,
        *,
        literal_special_tokens: bool = False,
        template_args: Mapping[str, Any] | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> list[int]: ...
    @overload
    async def tokenize(
        self,
        prompt: Texts | Sequence[Chat],
        *,
        literal_special_tokens: bool = False,
        template_args: Mapping[str, Any] | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> list[list[int]]: ...
    async def tokenize(
        self,
        prompt: Any,
        *,
        literal_special_tokens: bool = False,
        template_args: Mapping[str, Any] | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Any:
        return await self._run(
            calls.tokenize(prompt, model or self._model, literal_special_tokens, template_args),
            timeout,
        )

    @overload
    async def detokenize(
        self, ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str: ...
    @overload
    async def detokenize(
        self, ids: Sequence[Sequence[int]], *, model: str = "", timeout: float | None = None
    ) -> list[str]: ...
    async def detokenize(self, ids: Any, *, model: str = "", timeout: float | None = None) -> Any:
        return await self._run(calls.detokenize(ids, model or self._model), timeout)

    async def list_models(self, *, timeout: float | None = None) -> list[Model]:
        return list(await self._run(calls.list_models(), timeout))

    async def _run(self, plan: calls.Calls, timeout: float | None) -> Any:
        call, deadline = getattr(self._stub, plan.method), Deadline(timeout)
        with translated_errors(deadline):
            responses = [await call(each, timeout=deadline.left) for each in plan.messages]
        return plan.read(responses)
