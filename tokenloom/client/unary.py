"""The unary calls behind the clients' methods, through refusals and broken connections. No I/O."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypedDict

from tokenloom.client import requests, results
from tokenloom.client.building import build
from tokenloom.client.chats import ChatOptions, chat_message
from tokenloom.client.requests import GenerateOptions, Priority, is_single
from tokenloom.client.results import TokenloomError, retry_hint
from tokenloom.client.retries import Retries
from tokenloom.v1 import generation_pb2 as pb

# A longer list goes in several calls, each within the gateway's limits.
_CALL_ITEMS = 1024
_CALL_SIZE = 1 << 20
_LISTS = ("texts", "token_ids", "documents", "chats")
_ITEM = re.compile(rf"\b({'|'.join(_LISTS)})\[(\d+)\]")
# Yields seconds to wait and a message to call with. Is sent the response, or the error.
Steps = Generator[tuple[float, Any], Any, Any]


@dataclass(frozen=True)
class Calls:
    method: str
    messages: list[Any]
    read: Callable[[list[Any]], Any]  # Takes the responses.
    pins: bool = False  # Whether later calls must be answered with the first one's fingerprint.


def slices(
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


def texts_in(items: Iterable[Any], name: str) -> Iterator[str]:
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise TypeError(f"{name}[{index}] must be text, not {type(item).__name__}")
        yield item


def _one_or_all(single: bool, values: Sequence[Any]) -> Any:
    return values[0] if single else values


def generate(prompt: Any, options: GenerateOptions, model: str, raise_errors: bool) -> Calls:
    if is_single(prompt):
        messages = requests.generate_requests([prompt], options, model)
        return Calls("Generate", messages, lambda got: results.read_generation(got[0]))
    messages = requests.generate_requests(prompt, options, model)
    parts = slices(messages, pb.GenerateRequest.ByteSize, requests.prompts_at_once(messages))
    batches = [pb.GenerateBatchRequest(requests=part) for part in parts]
    return Calls("GenerateBatch", batches, lambda got: results.read_batches(got, raise_errors))


class ScoreOptions(TypedDict, total=False):
    context: str
    stride: int | None
    priority: Priority | None
    fingerprint: str
    cache_salt: str
    model: str


class TokenizeOptions(ChatOptions, total=False):
    literal_special_tokens: bool
    model: str


def score(text: Any, default_model: str, **options: Any) -> Calls:
    shared = requests.fields_from(options, ScoreOptions, default_model)
    shared["priority"] = requests.priority_number(options.get("priority"))
    single = is_single(text)
    messages = [
        build(pb.ScoreRequest, **shared, texts=part)
        for part in slices(texts_in([text] if single else text, "texts"), len)
    ]
    return Calls("Score", messages, lambda got: _one_or_all(single, results.read_scores(got)))


def tokenize(prompt: Any, default_model: str, **options: Any) -> Calls:
    shared = requests.fields_from(options, TokenizeOptions, default_model)
    single = is_single(prompt)
    for_chats: Any = {name: shared.pop(name, None) for name in ChatOptions.__annotations__}
    messages = []
    # A call answers its texts before its chats, so the two go apart to keep their order.
    for are_texts, run in groupby([prompt] if single else prompt, lambda p: isinstance(p, str)):
        if are_texts:
            messages += [build(pb.TokenizeRequest, **shared, texts=p) for p in slices(run, len)]
        else:
            parts = slices((chat_message(chat, for_chats) for chat in run), pb.Chat.ByteSize)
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
        for part in slices([ids] if single else ids, len)
    ]
    return Calls(
        "Detokenize",
        messages,
        lambda got: _one_or_all(single, [text for each in got for text in each.texts]),
    )


def list_models() -> Calls:
    return Calls("ListModels", [pb.ListModelsRequest()], lambda got: results.read_models(got[0]))


def steps(plan: Calls, retries: Retries) -> Steps:
    responses: list[Any] = []
    for message in plan.messages:
        if plan.pins and responses:
            message.fingerprint = responses[0].fingerprint
        try:
            response = yield from _answer(message, 0, retries)
        except TokenloomError as error:
            _count_from_first(error, plan.messages[: len(responses)])
            raise
        if isinstance(response, pb.GenerateBatchResponse):
            yield from _answer_refused(message, response, retries)
        retries.progressed()
        responses.append(response)
    return plan.read(responses)


def _count_from_first(error: TokenloomError, earlier: list[Any]) -> None:
    """The gateway names an item by its place in one call, which may be a later part of a list."""
    before = sum(len(getattr(message, name, ())) for message in earlier for name in _LISTS)
    error.message = _ITEM.sub(lambda at: f"{at[1]}[{int(at[2]) + before}]", error.message, count=1)


def _answer(message: Any, pause: float, retries: Retries) -> Steps:
    while isinstance(outcome := (yield pause, message), TokenloomError):
        pause = retries.pause_after(outcome)
    return outcome


def _answer_refused(
    batch: pb.GenerateBatchRequest, response: pb.GenerateBatchResponse, retries: Retries
) -> Steps:
    """Fills in the items that were refused with a hint to try again."""
    pending = list(zip(batch.requests, response.results, strict=True))
    while refused := [pair for pair in pending if retry_hint(pair[1].error) is not None]:
        if len(refused) < len(pending):
            retries.progressed()
        hint = max(retry_hint(result.error) or 0 for _, result in refused)
        if (pause := retries.pause_for(hint)) is None:
            return
        pending = refused
        again = pb.GenerateBatchRequest(requests=[request for request, _ in pending])
        answers = yield from _answer(again, pause, retries)
        for (_, result), answer in zip(pending, answers.results, strict=True):
            result.CopyFrom(answer)
