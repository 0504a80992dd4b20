"""Model workers that speak the real protocol and compute nothing."""

import asyncio
import random
import time
from typing import Any

from tokenloom.runtime.queue.redis import RedisQueue
from tokenloom.runtime.rpc import internal_channel
from tokenloom.runtime.trust import Trust
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom.v1.worker_pb2 import AttachRequest
from tokenloom.v1.worker_pb2_grpc import WorkerServiceStub


class FakeWorker:
    """Gives each of its rows a token every step, from those of some real text."""

    def __init__(self, model: str, tokenizer_hash: str, tokens: list[int], most_rows: int):
        self.step_seconds, self.step_tokens = 0.05, 1
        self._hello = worker_pb2.Hello(
            model=model,
            fingerprint="fake",
            tokenizer_hash=tokenizer_hash,
            exact=True,
            prefix_cache=True,
            cache_tokens=2**30,
            block_tokens=16,
            max_sequences=most_rows,
        )
        self._tokens = tokens * 2
        self._rows: dict[int, list[int]] = {}  # Tokens sent and wanted, by attempt.
        self._claims: list[int] = []
        self._steps_allowed = 0

    async def run(self, redis_url: str) -> None:
        queue = RedisQueue(redis_url)
        try:
            (address,) = await queue.gateways()
            trust = Trust(await queue.secret_of(address))
            async with internal_channel(address, trust) as channel:
                call = WorkerServiceStub(channel).Attach(metadata=trust.metadata)
                await call.write(AttachRequest(hello=self._hello))
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._pop(queue))
                    group.create_task(self._step(call))
                    async for message in call:
                        self._steps_allowed = message.steps_allowed
                        for attempt in message.cancel:
                            self._rows.pop(attempt, None)
        finally:
            await queue.close()

    async def _pop(self, queue: RedisQueue) -> None:
        while True:
            if len(self._rows) >= self._hello.max_sequences:
                await asyncio.sleep(0.2)
            elif entry := await queue.pop(self._hello.fingerprint, 2):
                for row in worker_pb2.Batch.FromString(entry).rows:
                    self._rows[row.attempt] = [0, row.max_new_tokens]
                    self._claims.append(row.attempt)

    async def _step(self, call: Any) -> None:
        due = time.monotonic() + random.uniform(0, self.step_seconds)
        sent = held = 0
        while True:
            due = max(due + self.step_seconds, time.monotonic() - 1)
            await asyncio.sleep(due - time.monotonic())
            while self._claims:
                claims, self._claims = self._claims, []
                await call.write(AttachRequest(claim={"attempts": claims}))
            held += self.step_tokens
            if not 0 < self._steps_allowed <= sent:  # As a real one, it joins the steps it holds.
                await call.write(self._next_tokens(held))
                sent, held = sent + 1, 0

    def _next_tokens(self, count: int) -> AttachRequest:
        message = AttachRequest(step={})
        for attempt, counts in list(self._rows.items()):
            sent, wanted = counts
            if not sent:
                message.step.updates.add(attempt=attempt, prompt={})
            update = message.step.updates.add(attempt=attempt, position=sent)
            counts[0] = min(sent + count, wanted)
            start = (attempt + sent) % (len(self._tokens) // 2)
            update.output.token_ids.extend(self._tokens[start : start + counts[0] - sent])
            if counts[0] == wanted:
                update.output.finish_reason, update.last = generation_pb2.FINISH_REASON_LENGTH, True
                del self._rows[attempt]
        return message
