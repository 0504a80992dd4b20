"""One call's text so far: what each window adds to it, and what the caller is told."""

import contextlib
from collections.abc import AsyncGenerator, Iterable

from tokenloom.v1.transcription_pb2 import Segment, TranscribeResponse, TranscriptionConfig
from tokenloom_gateway.audio.samples import RATE, Samples
from tokenloom_gateway.speech import pauses, segments, settings
from tokenloom_gateway.speech.listener import Heard, Listener
from tokenloom_gateway.speech.segments import WINDOW, Span
from tokenloom_gateway.telemetry import requests

Deltas = AsyncGenerator[TranscribeResponse, None]
_UNSURE_LOGPROB = -1.0


class Transcript:
    def __init__(self, listener: Listener, config: TranscriptionConfig):
        self.position = round(config.start * RATE)  # All before this sample is final.
        self._listener = listener
        self._no_speech_threshold = settings.no_speech_threshold(config)
        self._request_id = requests.current().id
        self._has_text = False

    async def advance(
        self,
        samples: Samples,
        *,
        timestamps: bool = True,
        partials: bool = False,
        live: bool = False,
    ) -> Deltas:
        """Settles the start of the samples that follow `position`.

        More than a window of them means that the speech runs on, so it is cut between words.
        """
        last = len(samples) <= WINDOW
        if not last:
            samples = samples[: pauses.quietest_point(samples[:WINDOW])]
        if self._no_speech_threshold < 1 and pauses.is_still(samples):
            # The model is no judge of this: given a prompt, it hears speech in an empty room.
            self.position += len(samples)
            yield self.report()
            return
        hearing = self._listener.hear(samples, timestamps=timestamps, brief=live)
        async with contextlib.aclosing(hearing):
            while not (heard := await anext(hearing)).complete:
                if partials and heard.no_speech_probability <= self._no_speech_threshold:
                    yield self._partial(heard, len(samples))
        spans: list[Span] = []
        settled = len(samples)
        if not self._is_silence(heard, samples):
            self._listener.language = heard.language
            first_timestamp = self._listener.controls.first_timestamp
            spans, settled = segments.settle(heard.tokens, first_timestamp, len(samples), last)
        found = [self._segment(span, heard) for span in spans]
        self.position += settled
        yield self._final(segment for segment in found if segment.text.strip())

    async def guess(self, samples: Samples) -> TranscribeResponse:
        """A quick reading of the samples that follow `position`, which settles nothing."""
        hearing = self._listener.hear(samples, timestamps=False, brief=True, greedy=True)
        *_, heard = [each async for each in hearing]
        silent = self._is_silence(heard, samples)
        return self.report() if silent else self._partial(heard, len(samples))

    def report(self, last: bool = False) -> TranscribeResponse:
        return TranscribeResponse(
            language=self._listener.language,
            position=self.position / RATE,
            usage=self._listener.usage if last else None,
            fingerprint=self._listener.fingerprint,
            request_id=self._request_id,
        )

    def _is_silence(self, heard: Heard, samples: Samples) -> bool:
        """Whisper's own rule trusts a sure reading, and it can be sure of words in a hiss."""
        return heard.no_speech_probability > self._no_speech_threshold and (
            heard.mean_logprob < _UNSURE_LOGPROB or pauses.is_steady(samples)
        )

    def _partial(self, heard: Heard, length: int) -> TranscribeResponse:
        delta = self.report()
        delta.partial.CopyFrom(self._segment(Span(0, length, heard.tokens), heard))
        # The last token may hold only the start of a character.
        delta.partial.text = delta.partial.text.rstrip("\N{REPLACEMENT CHARACTER}")
        return delta

    def _final(self, found: Iterable[Segment]) -> TranscribeResponse:
        delta = self.report()
        delta.segments.extend(found)
        text = "".join(segment.text for segment in delta.segments)
        delta.text = text if self._has_text else text.lstrip()
        self._has_text |= bool(text)
        return delta

    def _segment(self, span: Span, heard: Heard) -> Segment:
        return Segment(
            start=(self.position + span.start) / RATE,
            end=(self.position + span.end) / RATE,
            text=self._listener.text_of(span.tokens),
            token_ids=span.tokens,
            avg_logprob=heard.mean_logprob,
            no_speech_prob=heard.no_speech_probability,
        )
