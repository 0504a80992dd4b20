"""Runs an order's prompts through the Generator, and sends their choices whole or as they come."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.tasks import all_of
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import outputs
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.catalog import Route
from tokenloom_gateway.decoding import output_count
from tokenloom_gateway.generation import Generator, places_for
from tokenloom_gateway.http.order import Choice, Order, Prompt, Streaming
from tokenloom_gateway.http.reply import Reply, to_json
from tokenloom_gateway.telemetry import calls

_FINISH_REASONS = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_EOS: "stop",
    pb.FINISH_REASON_STOP: "stop",
}


class Answer:
    """Sample `i` of prompt `p` is choice `p * n + i`. If one prompt fails, all are cancelled."""

    def __init__(self, order: Order, generator: Generator, caller: Caller, reply: Reply):
        self._order = order
        self._generator = generator
        self._caller = caller
        self._reply = reply
        self._head: dict[str, Any] = {}
        self._usage = pb.Usage()
        self._choices: dict[int, Choice] = {}
        self._parts: defaultdict[int, list[pb.Output]] = defaultdict(list)

    async def send(self, sequences_at_once: int) -> None:
        requests, streaming = self._order.requests, self._order.streaming
        places = places_for(requests, min(sequences_at_once, self._caller.limit))
        await all_of(self._run(index, places) for index in range(len(requests)))
        if not streaming:
            await self._reply.whole(await self._written(self._whole))
            return
        if streaming.usage_at_end:
            await self._reply.event(self._message([], usage=self._counts()))
        await self._reply.event(b"[DONE]")

    async def _run(self, index: int, places: asyncio.Semaphore) -> None:
        try:
            async with places:
                await self._follow(self._order.requests[index], index)
        except RequestError as error:
            whose = f" (in prompt[{index}])" if len(self._order.requests) > 1 else ""
            raise RequestError(error.code, f"{error}{whose}", error.retry_after) from None

    async def _follow(self, request: pb.GenerateRequest, index: int) -> None:
        told: list[tuple[Route, list[int]]] = []
        first, count = index * output_count(request), output_count(request)
        deltas = self._generator.stream(
            request, self._caller, lambda *prompt: told.append(prompt), open_ended=True
        )
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                if first not in self._choices:
                    prompt = self._begin(request, delta, *told[-1])
                    for number in range(first, first + count):
                        self._choices[number] = self._order.new_choice(prompt)
                        if self._order.streaming:  # OpenAI's libraries need a first with no token.
                            await self._send_part(number, pb.Output(), self._order.streaming)
                self._usage.cached_tokens += delta.usage.cached_tokens
                for output in delta.outputs:
                    await self._take(first + output.index, output)

    def _begin(
        self, request: pb.GenerateRequest, delta: pb.GenerateResponse, route: Route, ids: list[int]
    ) -> Prompt:
        self._usage.prompt_tokens += len(ids)
        if not self._head:
            self._head = {
                "id": f"{self._order.id_prefix}-{calls.current().id}",
                "object": self._order.kind,
                "created": int(time.time()),
                "model": route.model,
                "system_fingerprint": delta.fingerprint,
            }
        return Prompt(request, ids, delta.prompt_score, route.tokenizer.vocabulary)

    async def _take(self, number: int, output: pb.Output) -> None:
        self._usage.generated_tokens += len(output.token_ids)
        if not (streaming := self._order.streaming):
            self._parts[number].append(output)
        elif output.text or output.logprobs or output.finish_reason:
            await self._send_part(number, output, streaming)

    async def _send_part(self, number: int, output: pb.Output, streaming: Streaming) -> None:
        choice = await self._written(lambda: self._choice(number, output))
        usage = self._counts() if streaming.usage_throughout else None
        extra = {"usage": usage} if streaming.usage_at_end else {}
        await self._reply.event(self._message([choice], **extra))

    async def _written(self, write: Callable[[], bytes]) -> bytes:
        return await asyncio.to_thread(write) if self._order.slow_to_write else write()

    def _whole(self) -> bytes:
        choices = [self._choice(n, outputs.join(self._parts[n])) for n in sorted(self._choices)]
        return self._message(choices, usage=self._counts())

    def _choice(self, number: int, output: pb.Output) -> bytes:
        ending = {"finish_reason": _FINISH_REASONS.get(output.finish_reason)}
        return to_json({"index": number} | self._choices[number](output) | ending)

    def _message(self, choices: list[bytes], **rest: Any) -> bytes:
        """Choices are encoded one at a time, since the encoder keeps the GIL until it is done."""
        return b'%b,"choices":[%b]}' % (to_json(self._head | rest)[:-1], b",".join(choices))

    def _counts(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
