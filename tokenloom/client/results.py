"""What the client returns and raises."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import grpc

from tokenloom.v1 import generation_pb2 as pb

FinishReason = Literal["length", "eos"]
_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_EOS: "eos",
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class TokenloomError(Exception):
    """A refused or failed call. `prompt_index` is set when one prompt of a list is the cause."""

    def __init__(self, code: grpc.StatusCode, message: str, prompt_index: int | None = None):
        super().__init__(code, message, prompt_index)
        self.code = code
        self.message = message
        self.prompt_index = prompt_index

    def __str__(self) -> str:
        where = "" if self.prompt_index is None else f" (prompt {self.prompt_index})"
        return f"{self.code.name}{where}: {self.message}"


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    generated_tokens: int


@dataclass(frozen=True)
class Output:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None: more is to come.


_NO_OUTPUT = Output(0, "", [], None)


@dataclass(frozen=True)
class Generation:
    """The answer to one prompt or, from `stream`, what is new of it."""

    outputs: list[Output]
    prompt_index: int = 0  # Its place in a list of prompts.
    usage: Usage | None = None  # In a stream: on the last delta.
    fingerprint: str = ""  # In a stream: on the first delta, like `request_id`.
    request_id: str = ""
    error: TokenloomError | None = None  # Only with `raise_errors=False`.

    @property
    def _first(self) -> Output:
        return next((output for output in self.outputs if output.index == 0), _NO_OUTPUT)

    @property
    def text(self) -> str:
        return self._first.text

    @property
    def token_ids(self) -> list[int]:
        return self._first.token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._first.finish_reason


@dataclass(frozen=True)
class Model:
    name: str
    context_length: int
    workers: int
    backend: str
    precision: str
    exact: bool
    fingerprint: str


def read_generation(response: pb.GenerateResponse, prompt_index: int = 0) -> Generation:
    usage = response.usage
    return Generation(
        outputs=[
            Output(o.index, o.text, list(o.token_ids), _FINISH_REASONS.get(o.finish_reason))
            for o in response.outputs
        ],
        prompt_index=prompt_index,
        usage=Usage(usage.prompt_tokens, usage.generated_tokens)
        if response.HasField("usage")
        else None,
        fingerprint=response.fingerprint,
        request_id=response.request_id,
    )


def read_failure(error: pb.Error, prompt_index: int, raise_errors: bool) -> Generation:
    code = _CODES.get(error.code, grpc.StatusCode.UNKNOWN)
    failure = TokenloomError(code, error.message, prompt_index)
    if raise_errors:
        raise failure
    return Generation([], prompt_index, error=failure)


def read_batch(
    response: pb.GenerateBatchResponse, first_index: int, raise_errors: bool
) -> list[Generation]:
    return [
        read_failure(result.error, index, raise_errors)
        if result.HasField("error")
        else read_generation(result.response, index)
        for index, result in enumerate(response.results, first_index)
    ]


def read_models(response: pb.ListModelsResponse) -> list[Model]:
    return [
        Model(m.name, m.context_length, m.workers, m.backend, m.precision, m.exact, m.fingerprint)
        for m in response.models
    ]


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise TokenloomError(error.code(), error.details() or "") from None
