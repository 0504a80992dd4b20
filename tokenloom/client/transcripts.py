"""What a transcription takes and gives."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from tokenloom.client.building import build, invalid
from tokenloom.client.requests import fields_from
from tokenloom.client.results import Usage, read_usage
from tokenloom.v1 import transcription_pb2 as pb

Encoding = Literal["s16le", "s16be", "s24le", "s32le", "f32le", "u8", "mulaw", "alaw"]
_NEIGHBOUR_SECONDS = 5


class TranscribeOptions(TypedDict, total=False):
    """Fields of TranscriptionConfig, described in docs/transcription.md. None leaves one absent."""

    model: str | None
    language: str | None
    translate: bool
    prompt: str | None
    timestamps: bool
    word_timestamps: bool
    temperature: float | None
    num_beams: int | None
    no_speech_threshold: float | None
    start: float | None
    previous_language: str | None
    fingerprint: str | None
    # For raw PCM.
    sample_rate: int | None
    channels: int | None
    encoding: Encoding | None


@dataclass(frozen=True)
class Word:
    start: float  # Seconds from the beginning of the audio.
    end: float
    text: str  # With its punctuation, and with the space before it if there is one.
    probability: float


@dataclass(frozen=True)
class Segment:
    start: float  # Seconds from the beginning of the audio.
    end: float
    text: str
    token_ids: list[int]  # With its timestamp tokens.
    avg_logprob: float
    no_speech_prob: float
    language: str = ""  # What is spoken in it, also when the text is a translation.
    words: list[Word] = field(default_factory=list)  # With `word_timestamps`.
    temperature: float = 0.0
    compression_ratio: float = 0.0
    unreliable: bool = False  # At every temperature the text was repetitive or unlikely.


@dataclass(frozen=True)
class Transcription:
    """The text of some audio or, from a stream, what is new of it."""

    text: str
    segments: list[Segment]
    language: str  # Empty until speech is heard, unless it was given.
    duration: float  # Seconds of audio; when live, so far.
    position: float  # Seconds of it that are final.
    partial: Segment | None = None  # In a stream: a guess at what follows, until the next delta.
    usage: Usage | None = None  # In a stream: on the last delta.
    fingerprint: str = ""
    request_id: str = ""


def config_from(options: TranscribeOptions, model: str, partials: bool) -> pb.TranscriptionConfig:
    fields = fields_from(options, TranscribeOptions, model)
    # Not `fields_by_name`: in early releases of protobuf 4, iterating over it gives no names.
    pcm = {each.name: fields.pop(each.name, None) for each in pb.RawPcm.DESCRIPTOR.fields}
    if pcm["sample_rate"] is not None:
        fields["pcm"] = build(pb.RawPcm, **pcm)
    elif any(value is not None for value in pcm.values()):
        raise invalid("channels and encoding describe raw PCM, which also needs its sample_rate")
    config: pb.TranscriptionConfig = build(pb.TranscriptionConfig, **fields, partials=partials)
    return config


def _read_segment(segment: pb.Segment) -> Segment:
    values: dict[str, Any] = {f.name: getattr(segment, f.name) for f in dataclasses.fields(Segment)}
    words = [Word(word.start, word.end, word.text, word.probability) for word in segment.words]
    values.update(token_ids=segment.token_ids[:], words=words)
    return Segment(**values)


def read_transcription(response: pb.TranscribeResponse) -> Transcription:
    return Transcription(
        text=response.text,
        segments=[_read_segment(segment) for segment in response.segments],
        language=response.language,
        duration=response.duration,
        position=response.position,
        partial=_read_segment(response.partial) if response.HasField("partial") else None,
        usage=read_usage(response.usage) if response.HasField("usage") else None,
        fingerprint=response.fingerprint,
        request_id=response.request_id,
    )


def join(deltas: Iterable[Transcription]) -> Transcription:
    parts = list(deltas)
    segments = [segment for part in parts for segment in part.segments]
    return dataclasses.replace(
        parts[-1],
        text="".join(part.text for part in parts),
        segments=segments,
        language=(segments and segments[0].language) or parts[-1].language,
    )


class UnreliableRanges:
    """Joins neighbouring unreliable segments, and gives each range once it cannot grow."""

    def __init__(self) -> None:
        self._open: tuple[float, float] | None = None

    def add(self, delta: Transcription) -> list[tuple[float, float]]:
        closed = []
        for segment in delta.segments:
            if not segment.unreliable or self._is_over_by(segment.start):
                closed += self.finish()
            if segment.unreliable:
                self._open = self._open[0] if self._open else segment.start, segment.end
        return closed + self.finish() if self._is_over_by(delta.position) else closed

    def finish(self) -> list[tuple[float, float]]:
        last, self._open = self._open, None
        return [last] if last else []

    def _is_over_by(self, time: float) -> bool:
        return self._open is not None and time > self._open[1] + _NEIGHBOUR_SECONDS
