"""Tokenloom as its callers meet it: text over gRPC, through Redis, a stream for each prompt."""

import asyncio
import time
from typing import Any

from benchmarks.workload import MODEL, THREADS, Clip, Job, Prompt
from tests.support.processes import Deployment
from tokenloom import AsyncClient, Usage


class Service(Deployment):
    def __init__(self, backend: str, model: str = MODEL):
        super().__init__()
        self._backend = backend
        self._model = model

    def launch(self) -> None:
        self.redis()
        start = time.perf_counter()
        self.gateway_process = self.serve(
            *("--model", self._model, "--redis-url", self.redis_url),
            *("--threads", THREADS, "--backend", self._backend),
        )
        self.start_seconds = time.perf_counter() - start
        children = self.gateway_process.children()
        self.worker_process = next(child for child in children if "worker" in child.cmdline())
        self._loop = self.enter_context(asyncio.Runner())
        self.client = self._loop.run(self._connect())
        self.callback(lambda: self._loop.run(self.client.close()))

    async def _connect(self) -> AsyncClient:
        client = AsyncClient(self.address)
        (model,) = await client.list_models()
        self.backend = model.backend
        return client

    def timed(self, method: str, job: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = self._loop.run(getattr(self, method)(job))
        return time.perf_counter() - start, result

    async def generate(self, job: Job) -> list[list[int]]:
        async def stream(prompt: Prompt) -> list[int]:
            deltas = self.client.stream(
                prompt.text,
                max_new_tokens=job.new_tokens,
                num_beams=job.beams,
                ignore_eos=True,
                **job.sampling,
            )
            return [token async for delta in deltas for token in delta.token_ids]

        return await asyncio.gather(*map(stream, job.prompts))

    async def score(self, lines: list[Prompt]) -> list[float]:
        return [score.logprob for score in await self.client.score([line.text for line in lines])]

    async def transcribe(self, clips: list[Clip]) -> list[list[int]]:
        calls = (self.client.transcribe(clip.file, language="en") for clip in clips)
        return [
            [token for segment in answer.segments for token in segment.token_ids]
            for answer in await asyncio.gather(*calls)
        ]

    async def first_token(self, text: str) -> Usage | None:
        return (await self.client.generate(text, max_new_tokens=1)).usage
