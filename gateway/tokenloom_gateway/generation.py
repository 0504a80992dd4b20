"""The life of one generation request, whichever call it came by."""

import asyncio
import contextlib
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable

from tokenloom.runtime.errors import unavailable
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import decoding, outputs, validation
from tokenloom_gateway.catalog import Catalog, Route
from tokenloom_gateway.dispatch.attempts import Attempt, StrandedError, new_id, news
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.prompts import prompt_ids
from tokenloom_gateway.scoring import total_up
from tokenloom_gateway.text.detokenizer import Detokenizer

Deltas = AsyncGenerator[pb.GenerateResponse, None]


class Generator:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher):
        self._catalog = catalog
        self._dispatcher = dispatcher

    async def stream(self, request: pb.GenerateRequest, caller: str) -> Deltas:
        """Tokens that come while the reader is busy join the next delta. Closing it cancels."""
        validation.check_request(request)
        decoding.check_settings(request)
        while True:
            route = await self._catalog.route(request.model, request.fingerprint)
            started = False
            try:
                async with contextlib.aclosing(self._run(request, route, caller)) as deltas:
                    async for delta in deltas:
                        started = True
                        yield delta
                return
            except StrandedError:
                if started:
                    raise unavailable(f"the workers for {route.model} went away") from None
                await self._catalog.wait_for_worker(route.model)

    async def answer(self, request: pb.GenerateRequest, caller: str) -> pb.GenerateResponse:
        whole = pb.GenerateResponse()
        async with contextlib.aclosing(self.stream(request, caller)) as deltas:
            async for delta in deltas:
                whole.MergeFrom(delta)
        joined = _by_index(whole.outputs)
        del whole.outputs[:]
        whole.outputs.extend(joined)
        return whole

    async def _run(self, request: pb.GenerateRequest, route: Route, caller: str) -> Deltas:
        prompt, max_new_tokens = await prompt_ids(request, route.tokenizer)
        seed = decoding.choose_seed(request)
        rows = decoding.make_rows(request, route.tokenizer, max_new_tokens, seed)
        wake, group = asyncio.Event(), new_id()
        attempts = [Attempt.of(row, prompt, route.fingerprint, caller, group, wake) for row in rows]
        # A chat's answer is a text of its own; any other continues its prompt.
        before = () if request.HasField("chat") else prompt
        texts = [
            outputs.OutputText(Detokenizer(route.tokenizer.vocabulary, before), request.stop[:])
            for _ in range(decoding.output_count(request))
        ]
        usage = pb.Usage(prompt_tokens=len(prompt))
        delta = pb.GenerateResponse(
            seed=seed, fingerprint=route.fingerprint, request_id=uuid.uuid4().hex
        )
        with self._dispatcher.running(attempts):
            while not (report := attempts[0].report):
                await news(*attempts)
            usage.cached_tokens = report.cached_tokens
            if rows[0].score_from:
                delta.prompt_score.CopyFrom(total_up(prompt[1:], [report.score]))
            while not all(text.finished for text in texts):
                while not any(attempt.outputs for attempt in attempts):
                    await news(*attempts)
                for attempt in attempts:
                    for output in _by_index(attempt.take_outputs()):
                        texts[output.index].fill(output)
                        delta.outputs.append(output)
                        usage.generated_tokens += len(output.token_ids)
                        if request.stop and output.finish_reason:
                            self._dispatcher.withdraw(attempt)
                            attempt.error = None  # Its output ended before anything went wrong.
                if all(text.finished for text in texts):
                    delta.usage.CopyFrom(usage)
                yield delta
                delta = pb.GenerateResponse()


def _by_index(parts: Iterable[pb.Output]) -> list[pb.Output]:
    grouped = defaultdict(list)
    for part in parts:
        grouped[part.index].append(part)
    return [outputs.join(grouped[index]) for index in sorted(grouped)]
