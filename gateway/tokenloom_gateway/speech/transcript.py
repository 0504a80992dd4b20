"""One call's text so far: what each window adds to it, and what the caller is told."""

from collections.abc import AsyncGenerator, Callable, Sequence

from tokenloom.v1 import transcription_pb2 as pb
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.speech import fallback, settings
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.refinement import Refiner
from tokenloom_gateway.speech.runner import ClipOptions, ClipRunner, Hypothesis
from tokenloom_gateway.speech.segments import Segment
from tokenloom_gateway.speech.windows import Window
from tokenloom_gateway.telemetry import requests

Deltas = AsyncGenerator[pb.TranscribeResponse, None]


class Transcript:
    def __init__(self, runner: ClipRunner, config: pb.TranscriptionConfig, caller: Caller):
        self.runner = runner
        self.config = config
        self.caller = caller
        self.position = round(config.start * RATE)  # All before this sample is final.
        self.duration = self.position
        self.language = runner.language or runner.previous_language  # At `position`.
        self.no_speech_threshold = settings.no_speech_threshold(config)
        self.skips = self.no_speech_threshold < 1
        self._request_id = requests.current().id
        self._has_text = False

    def refiner(
        self,
        timestamps: bool,
        beams: int,
        most_tokens: int | None = None,
        watch: Callable[[Hypothesis], None] = lambda heard: None,
    ) -> Refiner:
        """For one window."""
        language, temperature = self.runner.language, self.config.temperature
        options = ClipOptions(language, timestamps, temperature, beams, most_tokens, thorough=True)
        return Refiner(self.runner, self.config, options, watch)

    def report(self, last: bool = False) -> pb.TranscribeResponse:
        return pb.TranscribeResponse(
            language=self.language,
            position=self.position / RATE,
            duration=self.duration / RATE,
            usage=self.runner.usage if last else None,
            fingerprint=self.runner.fingerprint,
            request_id=self._request_id,
        )

    def guess(self, window: Window, heard: Hypothesis) -> pb.TranscribeResponse:
        """Of the window that follows `position`."""
        delta = self.report()
        # The last token may hold only the start of a character.
        text = self.runner.text_of(heard).rstrip("\N{REPLACEMENT CHARACTER}")
        segment = Segment(Span(0, window.length), text, heard.tokens, [], heard)
        delta.partial.CopyFrom(self._write(segment, window))
        return delta

    def settle(self, window: Window, found: Sequence[Segment]) -> pb.TranscribeResponse:
        """Makes the window that follows `position` final."""
        written = [self._write(segment, window) for segment in found]
        self.position += window.end
        self.language = written[-1].language if written else self.language
        delta = self.report()
        delta.segments.extend(written)
        text = "".join(segment.text for segment in written)
        delta.text = text if self._has_text else text.lstrip()
        self._has_text |= bool(text)
        return delta

    def _write(self, segment: Segment, window: Window) -> pb.Segment:
        def seconds(span: Span) -> tuple[float, float]:
            return (self.position + span.start) / RATE, (self.position + span.end) / RATE

        heard = segment.heard
        written = pb.Segment(
            text=segment.text,
            token_ids=segment.tokens,
            language=heard.language,
            avg_logprob=heard.mean_logprob,
            no_speech_prob=heard.no_speech_probability,
            temperature=heard.temperature,
            compression_ratio=fallback.compression_ratio(heard.text),
            unreliable=heard.unreliable,
        )
        spans = [window.place_word(word.span) for word in segment.words]
        whole = Span(spans[0].start, spans[-1].end) if spans else window.place(segment.span)
        written.start, written.end = seconds(whole)
        if self.config.word_timestamps:
            for word, (start, end) in zip(segment.words, map(seconds, spans), strict=True):
                written.words.add(
                    start=start, end=end, text=word.text, probability=word.probability
                )
        return written
