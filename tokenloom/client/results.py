"""What the client returns and raises."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import grpc

from tokenloom.v1 import generation_pb2 as pb

FinishReason = Literal["length", "eos", "stop", "tool_calls"]
_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_EOS: "eos",
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class TokenloomError(Exception):
    """A refused or failed call. `prompt_index` is set when one prompt of a list is the cause.

    `retry_after` is set when the same call may succeed that many seconds later.
    `request_id` finds a failed call in the gateway's log, if it got that far.
    """

    request_id = ""

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        prompt_index: int | None = None,
        retry_after: float | None = None,
    ):
        super().__init__(code, message, prompt_index)
        self.code = code
        self.message = message
        self.prompt_index = prompt_index
        self.retry_after = retry_after

    def __str__(self) -> str:
        where = "" if self.prompt_index is None else f" (prompt {self.prompt_index})"
        return f"{self.code.name}{where}: {self.message}"


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0  # Of those.


@dataclass(frozen=True)
class Score:
    token_ids: list[int]
    logprobs: list[float]
    logprob: float
    perplexity: float
    alternatives: list[dict[int, float]]  # For each token, the likeliest ids, best first.


class Scores(list[Score]):
    """A list of scores with the usage of them all."""

    usage: Usage


@dataclass(frozen=True)
class ToolCall:
    """In a stream, a call's first part has its id and name, and the others more arguments."""

    index: int
    id: str
    name: str
    arguments: str  # A JSON object.
    complete: bool  # The arguments are whole. A call that the token limit cut never has this.


@dataclass(frozen=True)
class Output:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None: more is to come.
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[dict[int, float]] = field(default_factory=list)
    score: float | None = None  # A beam's.
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the chat."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        extra = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extra.items() if v}


_NO_OUTPUT = Output(0, "", [], None)


@dataclass(frozen=True)
class Generation:
    """The answer to one prompt or, from `stream`, what is new of it."""

    outputs: list[Output]
    prompt_index: int = 0  # Its place in a list of prompts.
    usage: Usage | None = None  # In a stream: on the last delta.
    # In a stream, these four are on the first delta.
    fingerprint: str = ""
    request_id: str = ""
    seed: int | None = None  # When sampling.
    prompt_score: Score | None = None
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

    @property
    def reasoning(self) -> str:
        return self._first.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._first.tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self._first.message


@dataclass(frozen=True)
class Model:
    name: str
    context_length: int
    workers: int
    backend: str
    precision: str
    exact: bool
    fingerprint: str
    speech: bool = False  # It transcribes, and does not generate or score.
    defaults: str = ""  # Names what `model_defaults` gives. Empty if the checkpoint states none.
    task: str = ""  # "generate", "transcribe", "embed" or "rerank". Empty from an older gateway.
    dimensions: int = 0  # Of an embedding model's vectors.
    base_model: str = ""  # Set: it is an adapter on that model.


def _read_alternatives(messages: Iterable[pb.Alternatives]) -> list[dict[int, float]]:
    return [dict(zip(each.token_ids, each.logprobs, strict=True)) for each in messages]


def _read_output(output: pb.Output) -> Output:
    return Output(
        index=output.index,
        text=output.text,
        token_ids=output.token_ids[:],
        finish_reason=_FINISH_REASONS.get(output.finish_reason),
        logprobs=output.logprobs[:],
        alternatives=_read_alternatives(output.alternatives),
        score=output.score if output.HasField("score") else None,
        reasoning=output.reasoning,
        tool_calls=[
            ToolCall(each.index, each.id, each.name, each.arguments, each.complete)
            for each in output.tool_calls
        ],
    )


def _read_score(score: pb.TextScore) -> Score:
    alternatives = _read_alternatives(score.alternatives)
    return Score(
        score.token_ids[:], score.logprobs[:], score.logprob, score.perplexity, alternatives
    )


def read_usage(*parts: pb.Usage) -> Usage:
    return Usage(
        prompt_tokens=sum(part.prompt_tokens for part in parts),
        cached_tokens=sum(part.cached_tokens for part in parts),
        generated_tokens=sum(part.generated_tokens for part in parts),
        reasoning_tokens=sum(part.reasoning_tokens for part in parts),
    )


def read_generation(response: pb.GenerateResponse, prompt_index: int = 0) -> Generation:
    has = response.HasField
    return Generation(
        outputs=[_read_output(output) for output in response.outputs],
        prompt_index=prompt_index,
        usage=read_usage(response.usage) if has("usage") else None,
        fingerprint=response.fingerprint,
        request_id=response.request_id,
        seed=response.seed if has("seed") else None,
        prompt_score=_read_score(response.prompt_score) if has("prompt_score") else None,
    )


def read_scores(responses: list[pb.ScoreResponse]) -> Scores:
    scores = Scores(_read_score(score) for response in responses for score in response.scores)
    scores.usage = read_usage(*(response.usage for response in responses))
    return scores


def retry_hint(error: pb.Error) -> float | None:
    return error.retry_after.ToMilliseconds() / 1000 if error.HasField("retry_after") else None


def read_failure(error: pb.Error, prompt_index: int, raise_errors: bool) -> Generation:
    code = _CODES.get(error.code, grpc.StatusCode.UNKNOWN)
    failure = TokenloomError(code, error.message, prompt_index, retry_hint(error))
    if raise_errors:
        raise failure
    return Generation([], prompt_index, error=failure)


def read_batches(responses: list[pb.GenerateBatchResponse], raise_errors: bool) -> list[Generation]:
    return [
        read_failure(result.error, index, raise_errors)
        if result.HasField("error")
        else read_generation(result.response, index)
        for index, result in enumerate(each for response in responses for each in response.results)
    ]


def read_models(response: pb.ListModelsResponse) -> list[Model]:
    names = [each.name for each in fields(Model)]
    return [Model(*(getattr(model, name) for name in names)) for model in response.models]
