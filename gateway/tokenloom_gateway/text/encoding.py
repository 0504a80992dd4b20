"""Batches calls to the tokenizer worker with no timer: what arrives during one call is the next."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokenloom.runtime.errors import invalid, overloaded
from tokenloom.runtime.padding import strip_padding
from tokenloom.runtime.tasks import all_of
from tokenloom.v1.tokenizer_pb2 import EncodeItem, EncodeResponse
from tokenloom_gateway.telemetry import requests

# Rows times the longest text. This bounds the padded matrix and the time that a call takes.
_BATCH_BYTES = 256 << 10
# Longer texts and lists have a line of their own, and never hold up an ordinary prompt.
_LONG_BYTES = 16 << 10
# What may wait in each line.
MAX_WAITING_TEXTS = 16_384
MAX_WAITING_BYTES = 64 << 20

Call = Callable[[list[EncodeItem]], Awaitable[EncodeResponse]]


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    full_length: int  # Before `keep_last`.


@dataclass(frozen=True)
class _Waiter:
    item: EncodeItem
    size: int
    future: asyncio.Future[Encoded]


class _Line:
    def __init__(self, call: Call):
        self._call = call
        self._waiters: deque[_Waiter] = deque()
        self._bytes = 0
        self._task: asyncio.Task[None] | None = None

    def join(self, items: list[EncodeItem], sizes: list[int]) -> list[asyncio.Future[Encoded]]:
        texts, size = len(self._waiters) + len(items), self._bytes + sum(sizes)
        if texts > MAX_WAITING_TEXTS or size > MAX_WAITING_BYTES:
            raise overloaded(
                f"{len(self._waiters)} texts of {self._bytes} bytes wait for the tokenizer worker; "
                f"the limits are {MAX_WAITING_TEXTS} and {MAX_WAITING_BYTES}"
            )
        futures = [asyncio.get_running_loop().create_future() for _ in items]
        self._waiters += map(_Waiter, items, sizes, futures)
        self._bytes = size
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return futures

    def _next_batch(self) -> list[_Waiter]:
        batch: list[_Waiter] = []
        width = 0
        while self._waiters:
            width = max(width, self._waiters[0].size)
            if batch and width * (len(batch) + 1) > _BATCH_BYTES:
                break
            self._bytes -= (waiter := self._waiters.popleft()).size
            if not waiter.future.cancelled():
                batch.append(waiter)
        return batch

    async def _drain(self) -> None:
        while batch := self._next_batch():
            try:
                response = await self._call([waiter.item for waiter in batch])
                rows = zip(batch, strip_padding(response.ids), response.full_lengths, strict=True)
                for index, (waiter, ids, full_length) in enumerate(rows):
                    if waiter.future.done():
                        continue
                    if index in response.refusals:
                        waiter.future.set_exception(invalid(f"chat: {response.refusals[index]}"))
                    else:
                        waiter.future.set_result(Encoded(ids, full_length))
            except Exception as error:
                # The rest have waited through the same failure, and need not each wait again.
                for waiter in (*batch, *self._waiters):
                    if not waiter.future.done():
                        waiter.future.set_exception(error)
                self._waiters.clear()
                self._bytes = 0


class BatchingEncoder:
    def __init__(self, call: Call):
        self._prompts = _Line(call)
        self._bulk = _Line(call)

    def encode(self, item: EncodeItem) -> asyncio.Future[Encoded]:
        return self._join([item])[0]

    async def encode_all(self, items: list[EncodeItem]) -> list[list[int]]:
        return [encoded.ids for encoded in await all_of(self._join(items))]

    def _join(self, items: list[EncodeItem]) -> list[asyncio.Future[Encoded]]:
        sizes = [item.ByteSize() for item in items]
        if items and (traceparent := requests.current().span.traceparent):
            items[0].traceparent = traceparent
        return (self._prompts if sum(sizes) <= _LONG_BYTES else self._bulk).join(items, sizes)
