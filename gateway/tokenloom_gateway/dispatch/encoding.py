"""Batches calls to the tokenizer worker: what arrives during one call is the next."""

import asyncio
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokenloom.runtime.errors import unavailable
from tokenloom.runtime.padding import Ids, unpadded
from tokenloom.runtime.tasks import all_of
from tokenloom.v1.tokenizer_pb2 import ChatReport, EncodeItem, EncodeResponse, PooledReport
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import FieldError
from tokenloom_gateway.admission.limits import Allowance
from tokenloom_gateway.admission.turns import FairQueue
from tokenloom_gateway.dispatch.pacing import Pacer
from tokenloom_gateway.telemetry import requests

# Rows times the longest text. This bounds the padded matrix and the time that a call takes.
_BATCH_BYTES = 256 << 10
_BATCH_TEXTS = 256
# Longer texts and lists have queues of their own, and never hold up one of a far smaller size.
_QUEUE_BYTES = (16 << 10, _BATCH_BYTES)
# What may wait in each queue.
MAX_WAITING_TEXTS = 16_384
MAX_WAITING_BYTES = 64 << 20

Call = Callable[[list[EncodeItem]], Awaitable[EncodeResponse]]


@dataclass(frozen=True)
class Encoded:
    ids: Ids  # Empty, if there are more than the item's limit.
    full_length: int  # Before `keep_last`.
    counted: bool  # If not, the text has at least `full_length` tokens.
    chat: ChatReport | None
    pooled: PooledReport | None = None

    @property
    def described_length(self) -> str:
        return f"{'' if self.counted else 'over '}{self.full_length}"


@dataclass(frozen=True, eq=False)
class _Waiter:
    item: EncodeItem
    size: int
    future: asyncio.Future[Encoded]


class _Queue:
    def __init__(self, call: Call):
        self._call = call
        self._waiters = FairQueue[_Waiter]()
        self._texts = Allowance(MAX_WAITING_TEXTS, "texts that wait for the tokenizer worker")
        self._bytes = Allowance(MAX_WAITING_BYTES, "bytes that wait for the tokenizer worker")
        self._pacer = Pacer()
        self._task: asyncio.Task[None] | None = None

    async def encode(
        self, items: list[EncodeItem], sizes: list[int], caller: Caller
    ) -> list[Encoded]:
        with self._texts.claim(caller.name, len(items)), self._bytes.claim(caller.name, sum(sizes)):
            futures = [asyncio.get_running_loop().create_future() for _ in items]
            for waiter in (waiters := list(map(_Waiter, items, sizes, futures))):
                self._waiters.add(waiter, caller)
            if not self._task or self._task.done():
                self._task = asyncio.create_task(self._drain())
            try:
                return [await futures[0]] if len(futures) == 1 else await all_of(futures)
            finally:
                for waiter in waiters:
                    self._waiters.discard(waiter)

    def _next_batch(self) -> list[_Waiter]:
        batch: list[_Waiter] = []
        width = 0
        while self._waiters and len(batch) < _BATCH_TEXTS:
            width = max(width, self._waiters.peek().size)
            if batch and width * (len(batch) + 1) > _BATCH_BYTES:
                break
            if not (waiter := self._waiters.pop()).future.cancelled():
                batch.append(waiter)
        return batch

    async def _drain(self) -> None:
        while self._waiters:
            await self._pacer.wait()
            if not (batch := self._next_batch()):
                return
            try:
                response = await self._call([waiter.item for waiter in batch])
                rows = zip(batch, unpadded(response.ids), strict=True)
                for index, (waiter, ids) in enumerate(rows):
                    if not waiter.future.done():
                        _settle(waiter, ids, response, index)
            except Exception as error:
                # The rest have waited through the same failure, and need not each wait again.
                batch += (self._waiters.pop() for _ in range(len(self._waiters)))
                for waiter in batch:
                    if not waiter.future.done():
                        waiter.future.set_exception(error)


def _settle(waiter: _Waiter, ids: Ids, response: EncodeResponse, index: int) -> None:
    item, chat = waiter.item, response.chats.get(index)
    if index in response.refusals:
        waiter.future.set_exception(
            FieldError(
                "chat" if item.HasField("chat") else "texts",
                "{field}: {}",
                response.refusals[index],
            )
        )
    elif item.HasField("chat") and _was_misread(item, chat):
        problem = "the tokenizer worker is of an earlier release, and would misread this chat"
        waiter.future.set_exception(unavailable(problem, retry_after=1.0))
    else:
        length, counted = response.full_lengths[index], index not in response.uncounted
        waiter.future.set_result(Encoded(ids, length, counted, chat, response.pooled.get(index)))


def _was_misread(item: EncodeItem, report: ChatReport | None) -> bool:
    """Whether the worker, to judge by what it leaves unsaid, has passed over a part of the chat."""
    chat = item.chat
    if report and report.HasField("formats"):
        return False
    history = (each.tool_calls or each.tool_call_id or each.reasoning for each in chat.messages)
    if chat.tools or chat.HasField("reasoning") or any(history):
        return True
    named = any(message.name for message in chat.messages)
    shaped = item.keep_last or chat.template_args_json or chat.continue_final_message or named
    return bool(shaped) and not report


class BatchingEncoder:
    def __init__(self, call: Call):
        self._queues = [_Queue(call) for _ in range(len(_QUEUE_BYTES) + 1)]

    async def encode(self, item: EncodeItem, caller: Caller) -> Encoded:
        return (await self.encode_all([item], caller))[0]

    async def encode_all(self, items: list[EncodeItem], caller: Caller) -> list[Encoded]:
        sizes = [item.ByteSize() for item in items]
        if items and (traceparent := requests.current().span.traceparent):
            items[0].traceparent = traceparent
        queue = self._queues[bisect_left(_QUEUE_BYTES, sum(sizes))]
        return await queue.encode(items, sizes, caller)
