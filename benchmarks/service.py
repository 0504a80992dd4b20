"""Tokenloom as its callers meet it: text over gRPC, through Redis, a stream for each prompt."""

import asyncio
import time
from itertools import cycle
from typing import Any

import psutil

from benchmarks import event_loop
from benchmarks.quality import Prediction
from benchmarks.workload import THREADS, Clip, Job, Prompt, Request
from tests.support.processes import Deployment
from tokenloom import AsyncClient, Usage


class Service(Deployment):
    def __init__(self, model: str, *worker_flags: str):
        super().__init__()
        self._model = model
        self._flags = ("--threads", THREADS, *worker_flags)  # Of two alike, the later one counts.

    def launch(self, workers: int = 1) -> None:
        self._redis = self.redis()
        start = time.perf_counter()
        self.gateway_process = self.serve(
            "--model", self._model, "--redis-url", self.redis_url, *self._flags
        )
        self.start_seconds = time.perf_counter() - start
        children = self.gateway_process.children()
        self.worker_process = next(child for child in children if "worker" in child.cmdline())
        for count in range(2, workers + 1):
            self.worker(self._model, *self._flags).wait_until(lambda n=count: self.workers() == n)
        self.client = event_loop.run(self._connect())
        self.callback(lambda: event_loop.run(self.client.close()))

    def processes(self) -> list[psutil.Process]:
        return [self._redis, self.gateway_process, *self.gateway_process.children(recursive=True)]

    async def _connect(self) -> AsyncClient:
        client = AsyncClient(self.address)
        await client.list_models()
        return client

    def timed(self, method: str, job: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = event_loop.run(getattr(self, method)(job))
        return time.perf_counter() - start, result

    async def generate(self, job: Job) -> list[list[int]]:
        async def stream(prompt: Prompt, model: str) -> list[int]:
            deltas = self.client.stream(
                prompt.messages or prompt.text,
                max_new_tokens=job.new_tokens,
                model=model,
                num_beams=job.beams,
                ignore_eos=True,
                **job.sampling,
            )
            return [token async for delta in deltas for token in delta.token_ids]

        return await asyncio.gather(*map(stream, job.prompts, cycle(job.models)))

    async def answer(self, requests: list[Request]) -> list[list[int]]:
        async def send(request: Request) -> list[int]:
            await asyncio.sleep(request.arrival)
            return (await self.generate(Job([request.prompt], request.new_tokens)))[0]

        return await asyncio.gather(*map(send, requests))

    async def predict(self, ids: list[int]) -> Prediction:
        score = (await self.client.generate(ids, max_new_tokens=1, prompt_logprobs=1)).prompt_score
        return Prediction(score.logprobs, [next(iter(best)) for best in score.alternatives])

    async def score(self, lines: list[Prompt]) -> list[float]:
        return [score.logprob for score in await self.client.score([line.text for line in lines])]

    async def embed(self, texts: list[str]) -> list[list[float]]:
        return (await self.client.embed(texts)).vectors

    async def transcribe(self, clips: list[Clip]) -> list[list[int]]:
        calls = (self.client.transcribe(clip.file, language="en") for clip in clips)
        return [
            [token for segment in answer.segments for token in segment.token_ids]
            for answer in await asyncio.gather(*calls)
        ]

    async def write_down(self, recording: Clip) -> list[str]:
        return [(await self.client.transcribe(recording.file)).text]

    async def first_token(self, text: str) -> Usage | None:
        return (await self.client.generate(text, max_new_tokens=1)).usage
