"""Turns one window into segments, running it or its parts again until they can be trusted.

Each choice follows from the audio, the settings and the language before the window, so the result
is the same however the rows are scheduled.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

from tokenloom.v1.transcription_pb2 import TranscriptionConfig
from tokenloom_gateway.speech import coverage, fallback, languages, segments, settings
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.runner import ClipOptions, ClipRunner, Hypothesis
from tokenloom_gateway.speech.segments import Segment
from tokenloom_gateway.speech.windows import Clip

Previous = Callable[[], Awaitable[str]]  # The language so far. It may wait for earlier windows.

_MOST_PARTS = 12  # That one window may hear again. Each costs a pass of the encoder.
_LEAST_TO_HALVE = 6 * RATE
_BRIEF_SPEECH = _LARGE_HOLE = 2 * RATE


class Refiner:
    def __init__(
        self,
        runner: ClipRunner,
        config: TranscriptionConfig,
        options: ClipOptions,
        watch: Callable[[Hypothesis], None] = lambda heard: None,
    ):
        """`watch` sees the tokens of the first try as they come."""
        self._runner = runner
        self._options = options
        self._watch = watch
        self._threshold = settings.no_speech_threshold(config)
        self._parts_left = _MOST_PARTS
        self._found_nothing = False

    async def read(self, clip: Clip, previous: Previous) -> list[Segment]:
        heard = await self._runner.hear(clip.samples, self._options, self._watch)
        found = segments.in_order(await self._follow_language(clip, heard, previous))
        if self._options.timestamps:
            return found
        runs = groupby(found, lambda segment: segment.heard.language)
        return [reduce(segments.joined, run) for _, run in runs]

    async def _follow_language(
        self, clip: Clip, heard: Hypothesis, previous: Previous
    ) -> list[Segment]:
        if self._options.language:
            return await self._settle(clip, heard)
        if parts := await self._by_language(clip, heard):
            found: list[Segment] = []

            async def so_far() -> str:
                return found[-1].heard.language if found else await previous()

            for part in parts:
                found += await self._follow_language(part, await self._hear(part, ""), so_far)
            return found
        if not languages.is_clear(heard, clip):
            language = await previous() or heard.language
            heard = heard if language == heard.language else await self._hear(clip, language)
        return await self._settle(clip, heard)

    async def _by_language(self, clip: Clip, heard: Hypothesis) -> list[Clip]:
        """Its parts if one, heard alone, is clearly in another language. Otherwise empty."""
        foreign = languages.foreign_part(heard, clip)
        if not (foreign and self._spend([foreign])):
            return []
        alone = await self._runner.hear(foreign.samples, ClipOptions("", most_tokens=1))
        differs = alone.language != heard.language and languages.is_clear(alone, foreign)
        return parts if differs and self._spend(parts := clip.split(*foreign.span)) else []

    async def _settle(self, clip: Clip, first: Hypothesis) -> list[Segment]:
        # Speech that really repeats compresses well too, but it ends. In halves it passes.
        repeats = fallback.is_repetitive(first)
        if repeats and not first.cut_short and (found := await self._in_halves(clip, first)):
            return found
        heard = await self._fall_back(clip, first)
        if repeats and heard.unreliable and (found := await self._in_halves(clip, first)):
            return found
        controls, bytes_of = self._runner.controls, self._runner.vocabulary.bytes_of
        silent = fallback.is_silence(heard, self._threshold)
        found = [] if silent else segments.segments_of(heard, clip, controls, bytes_of)
        if not heard.token_ends:
            return found
        return coverage.spoken(clip, await self._fill_holes(clip, found, heard.language))

    async def _in_halves(self, clip: Clip, heard: Hypothesis) -> list[Segment]:
        if len(clip.samples) >= _LEAST_TO_HALVE and self._spend(halves := clip.halves()):
            return await self._read_again(halves, heard.language)
        return []

    async def _fall_back(self, clip: Clip, heard: Hypothesis) -> Hypothesis:
        tries, temperatures = [heard], fallback.temperatures_above(heard.temperature)
        while fallback.fails(heard) and not fallback.is_silence(heard, self._threshold):
            if not temperatures:
                return replace(fallback.least_bad(tries), unreliable=True)
            temperature = temperatures.pop(0)
            options = replace(self._options, language=heard.language, temperature=temperature)
            tries.append(heard := await self._runner.hear(clip.samples, options))
        return heard

    async def _fill_holes(self, clip: Clip, found: list[Segment], language: str) -> list[Segment]:
        done = clip.start
        for hole in coverage.holes(clip, found):
            # Where small holes have held nothing, the speaker hesitates or the room is noisy.
            if hole.end <= done or (self._found_nothing and clip.speech_in(hole) < _LARGE_HOLE):
                continue
            inside, part, parts = coverage.around(clip, found, hole)
            if self._spend(parts):
                again = await self._read_again(parts, language)
                if coverage.is_fuller(part, again, found[inside]):
                    found[inside] = again
                else:
                    self._found_nothing = True
                done = part.span.end
        return found

    async def _read_again(self, parts: Sequence[Clip], language: str) -> list[Segment]:
        """What the model passed over is often in another language."""

        async def so_far() -> str:
            return language

        found = []
        for part in parts:
            brief = part.speech < _BRIEF_SPEECH
            heard = await self._hear(part, language if brief else self._options.language)
            if not (brief and fallback.is_noise(heard, self._threshold)):
                found += await self._follow_language(part, heard, so_far)
        return found

    async def _hear(self, clip: Clip, language: str) -> Hypothesis:
        return await self._runner.hear(clip.samples, replace(self._options, language=language))

    def _spend(self, parts: Sequence[Clip]) -> bool:
        if not 0 < len(parts) <= self._parts_left:
            return False
        self._parts_left -= len(parts)
        return True
