"""Turns the client's arguments into messages."""

import time
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypedDict

import grpc

from tokenloom.client.results import TokenloomError
from tokenloom.v1 import generation_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2_000),
)
# A longer list goes in several calls, each within the gateway's limits.
_CALL_ITEMS = 1024
_CALL_BYTES = 1 << 20

Prompt = str | Sequence[int]
Prompts = list[str] | tuple[str, ...] | Sequence[Sequence[int]] | list[Prompt]


class GenerateOptions(TypedDict, total=False):
    """Fields of GenerateRequest, described in docs/api.md. None leaves one absent."""

    model: str | None
    max_new_tokens: int | None
    ignore_eos: bool
    truncate_prompt_tokens: int | None
    literal_special_tokens: bool
    fingerprint: str | None


def is_single(value: object) -> bool:
    """Whether this is one text or one list of ids, as against a list of them."""
    if isinstance(value, str):
        return True
    if isinstance(value, bytes) or not isinstance(value, Sequence):
        raise TypeError(f"expected text, token ids or a list of them, not {type(value).__name__}")
    return len(value) > 0 and isinstance(value[0], Integral)


def _build(kind: type[Any], **fields: Any) -> Any:
    """Protobuf's own errors do not say which field is at fault."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            problem = f"{name} cannot be {repr(value)[:80]}: {error}"
            raise TokenloomError(grpc.StatusCode.INVALID_ARGUMENT, problem) from None
    return message


def generate_requests(
    prompts: Iterable[Any], options: GenerateOptions, model: str
) -> list[pb.GenerateRequest]:
    if unknown := options.keys() - GenerateOptions.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    shared = _build(pb.GenerateRequest, **{**options, "model": options.get("model") or model})
    requests = []
    for prompt in prompts:
        if isinstance(prompt, str):
            request = _build(pb.GenerateRequest, text=prompt)
        else:
            request = _build(pb.GenerateRequest, token_ids={"ids": list(prompt)})
        request.MergeFrom(shared)
        requests.append(request)
    return requests


def _slices(items: Sequence[Any], sizes: Iterable[int]) -> Iterator[Sequence[Any]]:
    start = total = 0
    for index, size in enumerate(sizes):
        if index - start == _CALL_ITEMS or (index > start and total + size > _CALL_BYTES):
            yield items[start:index]
            start, total = index, 0
        total += size
    if items:
        yield items[start:]


def batch_calls(requests: list[pb.GenerateRequest]) -> list[pb.GenerateBatchRequest]:
    slices = _slices(requests, (request.ByteSize() for request in requests))
    return [pb.GenerateBatchRequest(requests=part) for part in slices]


def tokenize_calls(texts: Sequence[str], model: str, literal: bool) -> list[pb.TokenizeRequest]:
    return [
        _build(pb.TokenizeRequest, model=model, texts=part, literal_special_tokens=literal)
        for part in _slices(texts, map(len, texts))
    ]


def detokenize_calls(rows: Sequence[Any], model: str) -> list[pb.DetokenizeRequest]:
    return [
        _build(pb.DetokenizeRequest, model=model, token_ids=[{"ids": list(row)} for row in part])
        for part in _slices(rows, map(len, rows))
    ]


class Deadline:
    """One timeout over all the calls that a list needs."""

    def __init__(self, timeout: float | None):
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)
