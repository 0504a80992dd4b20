"""The life of one generation request, whichever call it came by."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator

from tokenloom.runtime.errors import invalid
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import worker_pb2
from tokenloom_gateway import validation
from tokenloom_gateway.catalog import Catalog, Route
from tokenloom_gateway.dispatch.attempts import Attempt, StrandedError, new_attempt_id
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.prompts import prompt_ids
from tokenloom_gateway.text.detokenizer import Detokenizer

Deltas = AsyncGenerator[pb.GenerateResponse, None]


class Generator:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher):
        self._catalog = catalog
        self._dispatcher = dispatcher

    async def stream(self, request: pb.GenerateRequest, caller: str) -> Deltas:
        """Tokens that come while the reader is busy join the next delta. Closing it cancels."""
        validation.check_request(request)
        while True:
            route = await self._catalog.route(request.model, request.fingerprint)
            prompt, max_new_tokens = await prompt_ids(request, route.tokenizer)
            if not route.fingerprint:
                # The request is valid, but the worker that comes may need another tokenizer.
                await self._catalog.wait_for_worker(route.model)
                continue
            row = worker_pb2.Row(
                attempt=new_attempt_id(),
                max_new_tokens=max_new_tokens,
                end_tokens=() if request.ignore_eos else route.tokenizer.end_tokens,
            )
            attempt = Attempt(row, prompt, route.fingerprint, caller, asyncio.Event())
            try:
                async with contextlib.aclosing(self._run(attempt, route)) as deltas:
                    async for delta in deltas:
                        yield delta
                return
            except StrandedError:
                continue

    async def answer(self, request: pb.GenerateRequest, caller: str) -> pb.GenerateResponse:
        whole = pb.GenerateResponse()
        output = whole.outputs.add()
        texts = []
        async with contextlib.aclosing(self.stream(request, caller)) as deltas:
            async for delta in deltas:
                texts.append(delta.outputs[0].text)
                output.MergeFrom(delta.outputs.pop())
                whole.MergeFrom(delta)
        output.text = "".join(texts)
        return whole

    async def _run(self, attempt: Attempt, route: Route) -> Deltas:
        self._check_cache(attempt)
        detokenizer = Detokenizer(route.tokenizer.vocabulary, attempt.prompt)
        delta = pb.GenerateResponse(fingerprint=attempt.fingerprint, request_id=uuid.uuid4().hex)
        try:
            if attempt.row.max_new_tokens:
                self._dispatcher.submit([attempt])
            else:
                attempt.outputs.append(pb.Output(finish_reason=pb.FINISH_REASON_LENGTH))
            while True:
                while not attempt.outputs:
                    if attempt.error:
                        raise attempt.error
                    attempt.wake.clear()
                    await attempt.wake.wait()
                output = delta.outputs.add()
                for part in attempt.outputs:
                    output.MergeFrom(part)
                attempt.outputs.clear()
                ended = output.finish_reason == pb.FINISH_REASON_EOS
                output.text = detokenizer.push(output.token_ids[: -1 if ended else None])
                if output.finish_reason:
                    output.text += detokenizer.rest()
                    delta.usage.prompt_tokens = len(attempt.prompt)
                    delta.usage.generated_tokens = attempt.received
                    yield delta
                    return
                yield delta
                delta = pb.GenerateResponse()
        finally:
            self._dispatcher.withdraw(attempt)

    def _check_cache(self, attempt: Attempt) -> None:
        workers = self._dispatcher.registry.of_fingerprint(attempt.fingerprint)
        needed = len(attempt.prompt) + attempt.row.max_new_tokens
        if needed > (largest := max((w.hello.cache_tokens for w in workers), default=needed)):
            raise invalid(
                f"the prompt's {len(attempt.prompt)} tokens plus max_new_tokens "
                f"{attempt.row.max_new_tokens} exceed the worker's KV cache of {largest} tokens"
            )
