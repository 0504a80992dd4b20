"""The blocking client."""

import queue
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, Unpack, overload

import grpc

from tokenloom.client import calls, requests, results
from tokenloom.client.deadline import Deadline
from tokenloom.client.requests import Chat, GenerateOptions, Prompt, Prompts, Texts
from tokenloom.client.results import Generation, Model, Score, Scores, translated_errors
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
    ) -> Any:
        """Answers one prompt, or a list in order.

        With `raise_errors=False`, a prompt of a list that fails gets its `error` set instead.
        """
        return self._run(calls.generate(prompt, options, self._model, raise_errors), timeout)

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
        deadline = Deadline(timeout)
        call: Any
        if single:
            call = self._stub.GenerateStream(messages[0], timeout=deadline.left)
            deltas = map(results.read_generation, call)
        else:
            window = Window(messages, outbox.put, raise_errors)
            call = self._stub.Exchange(iter(outbox.get, None), timeout=deadline.left)
            deltas = filter(None, map(window.receive, call))  # type: ignore[assignment]
        try:
            with translated_errors(deadline):
                yield from deltas
        finally:
            call.cancel()
            outbox.put(None)

    @overload
    def score(
        self,
        text: str,
        *,
        context: str = "",
        stride: int | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Texts,
        *,
        context: str = "",
        stride: int | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Scores: ...
    def score(
        self,
        text: Any,
        *,
        context: str = "",
        stride: int | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Any:
        """Scores one text, or each of a list, as what follows `context`."""
        return self._run(calls.score(text, context, stride, model or self._model), timeout)

    @overload
    def tokenize(
        self,
        prompt: str | Chat,
        *,
        literal_special_tokens: bool = False,
        template_args: Mapping[str, Any] | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> list[int]: ...
    @overload
    def tokenize(
        self,
        prompt: Texts | Sequence[Chat],
        *,
        literal_special_tokens: bool = False,
        template_args: Mapping[str, Any] | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> list[list[int]]: ...
    def tokenize(
        self,
        prompt: Any,
        *,
        literal_special_tokens: bool = False,
        template_args: Mapping[str, Any] | None = None,
        model: str = "",
        timeout: float | None = None,
    ) -> Any:
        return self._run(
            calls.tokenize(prompt, model or self._model, literal_special_tokens, template_args),
            timeout,
        )

    @overload
    def detokenize(
        self, ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str: ...
    @overload
    def detokenize(
        self, ids: Sequence[Sequence[int]], *, model: str = "", timeout: float | None = None
    ) -> list[str]: ...
    def detokenize(self, ids: Any, *, model: str = "", timeout: float | None = None) -> Any:
        return self._run(calls.detokenize(ids, model or self._model), timeout)

    def list_models(self, *, timeout: float | None = None) -> list[Model]:
        return list(self._run(calls.list_models(), timeout))

    def _run(self, plan: calls.Calls, timeout: float | None) -> Any:
        call, deadline = getattr(self._stub, plan.method), Deadline(timeout)
        with translated_errors(deadline):
            responses = [call(each, timeout=deadline.left) for each in plan.messages]
        return plan.read(responses)
