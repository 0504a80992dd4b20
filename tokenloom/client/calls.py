"""The unary calls behind each of the clients' methods, and what to make of their answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tokenloom.client import results
from tokenloom.client.requests import (
    GenerateOptions,
    Priority,
    build,
    chat_message,
    generate_requests,
    is_single,
    priority_number,
    prompts_at_once,
)
from tokenloom.v1 import generation_pb2 as pb

# A longer list goes in several calls, each within the gateway's limits.
_CALL_ITEMS = 1024
_CALL_SIZE = 1 << 20


@dataclass(frozen=True)
class Calls:
    method: str
    messages: list[Any]
    read: Callable[[list[Any]], Any]  # Takes the responses.


def _slices(
    items: Iterable[Any], size: Callable[[Any], int], most: int = _CALL_ITEMS
) -> Iterator[list[Any]]:
    part: list[Any] = []
    total = 0
    for item in items:
        if len(part) == most or (part and total + size(item) > _CALL_SIZE):
            yield part
            part, total = [], 0
        part.append(item)
        total += size(item)
    if part:
        yield part


def _one_or_all(single: bool, values: Sequence[Any]) -> Any:
    return values[0] if single else values


def generate(prompt: Any, options: GenerateOptions, model: str, raise_errors: bool) -> Calls:
    if is_single(prompt):
        messages = generate_requests([prompt], options, model)
        return Calls("Generate", messages, lambda got: results.read_generation(got[0]))
    messages = generate_requests(prompt, options, model)
    parts = _slices(messages, pb.GenerateRequest.ByteSize, prompts_at_once(messages))
    batches = [pb.GenerateBatchRequest(requests=part) for part in parts]
    return Calls("GenerateBatch", batches, lambda got: results.read_batches(got, raise_errors))


def score(
    text: Any,
    context: str,
    stride: int | None,
    model: str,
    priority: Priority | None,
    fingerprint: str,
    cache_salt: str,
) -> Calls:
    single = is_single(text)
    shared = {"model": model, "context": context, "priority": priority_number(priority)}
    shared |= {"fingerprint": fingerprint, "cache_salt": cache_salt}
    messages = [
        build(pb.ScoreRequest, **shared, texts=part, stride=stride)
        for part in _slices([text] if single else text, len)
    ]
    return Calls("Score", messages, lambda got: _one_or_all(single, results.read_scores(got)))


def tokenize(
    prompt: Any, model: str, literal: bool, template_args: Mapping[str, Any] | None
) -> Calls:
    single = is_single(prompt)
    shared = {"model": model, "literal_special_tokens": literal}
    messages = []
    # A call answers its texts before its chats, so the two go apart to keep their order.
    for are_texts, run in groupby([prompt] if single else prompt, lambda p: isinstance(p, str)):
        if are_texts:
            messages += [build(pb.TokenizeRequest, **shared, texts=p) for p in _slices(run, len)]
        else:
            parts = _slices((chat_message(chat, template_args) for chat in run), pb.Chat.ByteSize)
            messages += [build(pb.TokenizeRequest, **shared, chats=part) for part in parts]
    return Calls(
        "Tokenize",
        messages,
        lambda got: _one_or_all(single, [row.ids[:] for each in got for row in each.token_ids]),
    )


def detokenize(ids: Any, model: str) -> Calls:
    single = is_single(ids) or not ids
    messages = [
        build(pb.DetokenizeRequest, model=model, token_ids=[{"ids": list(row)} for row in part])
        for part in _slices([ids] if single else ids, len)
    ]
    return Calls(
        "Detokenize",
        messages,
        lambda got: _one_or_all(single, [text for each in got for text in each.texts]),
    )


def list_models() -> Calls:
    return Calls("ListModels", [pb.ListModelsRequest()], lambda got: results.read_models(got[0]))
