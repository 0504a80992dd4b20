"""Runs one call's windows on the workers, each as an ordinary row."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tokenloom.v1.generation_pb2 import Usage
from tokenloom.v1.transcription_pb2 import TranscriptionConfig
from tokenloom.v1.worker_pb2 import Audio, Beams, Row
from tokenloom_gateway.audio.samples import RATE, Samples
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.catalog import Catalog
from tokenloom_gateway.dispatch.attempts import Attempt, Job, StrandedError, news
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.speech import settings

# More than anyone says. On speech that breaks off, a model may repeat itself until it is stopped.
_BRIEF_TOKENS, _BRIEF_TOKENS_A_SECOND = 24, 20


@dataclass
class Heard:
    """What the model has made of a window so far."""

    language: str
    no_speech_probability: float
    tokens: list[int] = field(default_factory=list)  # Without the end token.
    logprobs: list[float] = field(default_factory=list)  # With it.
    complete: bool = False

    @property
    def mean_logprob(self) -> float:
        return fmean(self.logprobs)


Hearing = AsyncGenerator[Heard, None]


class Listener:
    def __init__(
        self, catalog: Catalog, dispatcher: Dispatcher, config: TranscriptionConfig, caller: Caller
    ):
        self.usage = Usage()
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._config = config
        self._job = Job(caller, pinned=bool(config.fingerprint and config.start))

    async def prepare(self) -> None:
        """Chooses the workers, and checks the settings against their model."""
        config, catalog = self._config, self._catalog
        route_to = catalog.route_to_resume if self._job.pinned else catalog.route
        self._route = await route_to(config.model, config.fingerprint, speech=True)
        assert self._route.tokenizer.speech
        self.controls = self._route.tokenizer.speech
        self.language = settings.language_code(config, self.controls)  # Empty: detect it.
        self._preamble = await settings.preamble(
            config.prompt, self._route.tokenizer, self.controls, self._job.caller
        )

    @property
    def fingerprint(self) -> str:
        """Empty while another could still take its place."""
        return self._route.fingerprint if self._job.pinned else ""

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._route.tokenizer.vocabulary.decode([t for t in tokens if t < self.controls.end])

    async def hear(
        self, samples: Samples, *, timestamps: bool, brief: bool, greedy: bool = False
    ) -> Hearing:
        """Yields as tokens come, the last time with `complete` set."""
        while True:
            prompt = settings.decoder_prompt(
                self.controls, self._preamble, self.language, self._config.translate, timestamps
            )
            row = self._row(samples, len(prompt), brief, 1 if greedy else self._config.num_beams)
            attempt = self._job.attempt(row, prompt, self._route.fingerprint, asyncio.Event())
            try:
                async with contextlib.aclosing(self._run(attempt)) as hearing:
                    async for heard in hearing:
                        yield heard
                return
            except StrandedError:
                await self._catalog.wait_for_worker(self._route.model)
                await self.prepare()

    def _row(self, samples: Samples, prompt_tokens: int, brief: bool, beams: int) -> Row:
        room = self._route.tokenizer.context_length - prompt_tokens
        if brief:
            room = min(room, _BRIEF_TOKENS + _BRIEF_TOKENS_A_SECOND * len(samples) // RATE)
        return Row(
            max_new_tokens=room,
            end_tokens=[self.controls.end],
            repetition_penalty=1,
            beams=Beams(width=beams, returned=1, length_penalty=1) if beams > 1 else None,
            audio=Audio(samples=samples.tobytes(), detect_language=not self.language),
        )

    async def _run(self, attempt: Attempt) -> Hearing:
        with self._dispatcher.running([attempt]):
            while not attempt.report:
                await news(attempt)
            report = attempt.report.speech
            codes = {token: code for code, token in self.controls.languages.items()}
            heard = Heard(
                self.language or codes[report.language_token], report.no_speech_probability
            )
            while not heard.complete:
                while not attempt.outputs:
                    await news(attempt)
                (output,) = attempt.take_outputs()
                heard.tokens += (token for token in output.token_ids if token != self.controls.end)
                heard.logprobs += output.logprobs
                heard.complete = bool(output.finish_reason)
                self.usage.generated_tokens += len(output.token_ids)
                self.usage.prompt_tokens += len(attempt.prompt) if heard.complete else 0
                yield heard
