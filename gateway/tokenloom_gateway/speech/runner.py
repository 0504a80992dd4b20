"""Runs one call's clips on the workers, each as an ordinary row."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.features import WORD_TIMES
from tokenloom.v1.generation_pb2 import FINISH_REASON_LENGTH, Usage
from tokenloom.v1.transcription_pb2 import TranscriptionConfig
from tokenloom.v1.worker_pb2 import Audio, Beams, Row, Sampling, SpeechReport
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Attempt, Job, StrandedError, next_change
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.tokenizers import TRANSCRIBE
from tokenloom_gateway.speech import settings
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE, Samples

STEP = RATE // 50  # The model's unit of time.
_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class ClipOptions:
    """How to transcribe a clip."""

    language: str  # Empty: detect it.
    timestamps: bool = False
    temperature: float = 0.0
    beams: int = 1
    most_tokens: int | None = None
    thorough: bool = False  # With the tokens' times and, if it is detected, the language by parts.


@dataclass
class Hypothesis:
    """The model's transcript of a clip so far."""

    language: str
    language_probability: float
    stretches: dict[Span, dict[str, float]]  # The likeliest languages in spans of it, each alone.
    no_speech_probability: float
    temperature: float
    tokens: list[int] = field(default_factory=list)  # Without the end token.
    logprobs: list[float] = field(default_factory=list)  # With it.
    token_ends: list[int] = field(default_factory=list)  # In STEPs, if the worker aligned them.
    text: bytes = b""  # Once it is complete.
    cut_short: bool = False
    unreliable: bool = False

    @property
    def mean_logprob(self) -> float:
        return fmean(self.logprobs)


class ClipRunner:
    def __init__(
        self, catalog: Catalog, dispatcher: Dispatcher, config: TranscriptionConfig, caller: Caller
    ):
        self.usage = Usage()
        self._catalog = catalog
        self._dispatcher = dispatcher
        self._config = config
        needs = frozenset([WORD_TIMES] if config.word_timestamps else [])
        self._job = Job(caller, needs=needs, pinned=bool(config.fingerprint and config.start))
        self._rerouting = asyncio.Lock()

    async def prepare(self) -> None:
        """Chooses the workers, and checks the settings against their model."""
        config, catalog = self._config, self._catalog
        route_to = catalog.route_to_resume if self._job.pinned else catalog.route
        route = await route_to(config.model, config.fingerprint, self._job.needs, TRANSCRIBE)
        controls = route.tokenizer.speech
        assert controls
        self.language, self.previous_language = settings.language_codes(config, controls)
        self._preamble = await settings.preamble(
            config.prompt, route.tokenizer, controls, self._job.caller
        )
        self._route, self.controls = route, controls
        self.vocabulary = route.tokenizer.vocabulary

    @property
    def fingerprint(self) -> str:
        """Empty while another could still take its place."""
        return self._route.fingerprint if self._job.pinned else ""

    def text_of(self, heard: Hypothesis) -> str:
        return self.vocabulary.decode([each for each in heard.tokens if each < self.controls.end])

    async def hear(
        self,
        samples: Samples,
        options: ClipOptions,
        watch: Callable[[Hypothesis], None] = lambda heard: None,
    ) -> Hypothesis:
        """`watch` is called as tokens come. Several clips may be heard at once."""
        while True:
            route = self._route
            try:
                return await self._run(self._attempt(samples, options), options, watch)
            except StrandedError:
                async with self._rerouting:
                    if self._route is route:
                        await self._catalog.wait_for_worker(route.model)
                        await self.prepare()

    def _attempt(self, samples: Samples, options: ClipOptions) -> Attempt:
        controls, translate = self.controls, self._config.translate
        prompt = settings.decoder_prompt(
            controls, self._preamble, options.language, translate, options.timestamps
        )
        room = self._route.tokenizer.context_length - len(prompt)
        row = Row(
            max_new_tokens=min(room, options.most_tokens or room),
            end_tokens=[controls.end],
            repetition_penalty=1,
            audio=Audio(
                samples=samples.tobytes(),
                detect_language=not options.language,
                align=options.thorough,
                survey_languages=options.thorough and not options.language,
            ),
        )
        if options.temperature:  # Each temperature has its own seed, the same on every call.
            seed = round(options.temperature * 1000)
            row.sampling.CopyFrom(Sampling(temperature=options.temperature, top_p=1, seed=seed))
        elif options.beams > 1:
            row.beams.CopyFrom(Beams(width=options.beams, returned=1, length_penalty=1))
        return self._job.attempt(row, prompt, self._route.fingerprint, asyncio.Event())

    async def _run(
        self, attempt: Attempt, options: ClipOptions, watch: Callable[[Hypothesis], None]
    ) -> Hypothesis:
        await self._submit(attempt)
        try:
            while not attempt.report:
                await next_change(attempt)
            heard = self._begin(attempt.report.speech, options)
            while True:
                while not attempt.outputs:
                    await next_change(attempt)
                (output,) = attempt.take_outputs()
                heard.tokens += (token for token in output.token_ids if token != self.controls.end)
                heard.logprobs += output.logprobs
                self.usage.generated_tokens += len(output.token_ids)
                if output.finish_reason:
                    break
                watch(heard)
        finally:
            self._dispatcher.withdraw(attempt)
        self.usage.prompt_tokens += len(attempt.prompt)
        heard.text = self.text_of(heard).strip().encode()
        heard.cut_short = output.finish_reason == FINISH_REASON_LENGTH
        heard.token_ends = attempt.token_ends
        return heard

    async def _submit(self, attempt: Attempt) -> None:
        """A call that has begun waits for room in the backlog, which its own rows may fill."""
        while True:
            try:
                return self._dispatcher.submit([attempt])
            except RequestError as error:
                if not (self._job.admitted and error.code is grpc.StatusCode.RESOURCE_EXHAUSTED):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)  # Nothing signals room.

    def _begin(self, report: SpeechReport, options: ClipOptions) -> Hypothesis:
        codes = {token: code for code, token in self.controls.languages.items()}
        stretches = {
            Span(each.start * STEP, each.end * STEP): {
                codes[token]: probability for token, probability in sorted(each.languages.items())
            }
            for each in report.stretches
        }
        return Hypothesis(
            options.language or codes[report.language_token],
            report.language_probability,
            stretches,
            report.no_speech_probability,
            options.temperature,
        )
