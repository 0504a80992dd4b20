"""Turns a transcription's deltas into text, SRT, VTT or JSON, as far as each allows."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator

from tokenloom.cli.printing import json_line
from tokenloom.client import subtitles, transcripts
from tokenloom.client.cues import CueLimits
from tokenloom.client.transcripts import Segment, Transcription, UnreliableRanges

SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}

log = logging.getLogger(__name__)


def render(
    kind: str, limits: CueLimits, name: str, deltas: Iterable[Transcription], label: str = ""
) -> Iterator[str]:
    """Yields whole lines. In text, `label` starts each of them."""
    if kind == "json":
        yield json_record(name, transcripts.join(deltas))
    elif kind in subtitles.FORMATS:
        yield from subtitles.stream(deltas, kind, limits)
    else:
        segment = None
        for segment in (each for delta in deltas for each in delta.segments):
            yield "".join(f"{label}{line}\n" for line in _text_lines(segment))
        if not segment:
            yield f"{label}\n"


def _text_lines(segment: Segment) -> list[str]:
    timed = [f"{w.start:.2f}\t{w.end:.2f}\t{' '.join(w.text.split())}" for w in segment.words]
    return timed or [" ".join(segment.text.split())]


def json_record(name: str, transcription: Transcription) -> str:
    record = dataclasses.asdict(transcription)
    del record["position"], record["request_id"]
    if not transcription.partial:
        del record["partial"]
    return json_line({"file": name} | record)


def with_warnings(name: str, deltas: Iterable[Transcription]) -> Iterator[Transcription]:
    """Passes the deltas on, and warns of each unreliable range once its end is known."""

    def warn(ranges: Iterable[tuple[float, float]]) -> None:
        for times in ranges:
            start, end = (subtitles.clock(round(time * 1000)) for time in times)
            log.warning("%s: the text from %s to %s is unreliable", name, start, end)

    unreliable = UnreliableRanges()
    try:
        for delta in deltas:
            warn(unreliable.add(delta))
            yield delta
    finally:
        warn(unreliable.finish())
