"""Turns a transcription's deltas into text, SRT, VTT or JSON, as far as each allows."""

import dataclasses
from collections.abc import Iterable, Iterator

from tokenloom.cli.printing import json_line
from tokenloom.client import subtitles, transcripts
from tokenloom.client.transcripts import Transcription

SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}


def render(kind: str, name: str, deltas: Iterable[Transcription], label: str = "") -> Iterator[str]:
    """Yields whole lines. In text, `label` starts each of them."""
    if kind == "json":
        yield json_record(name, transcripts.join(deltas))
        return
    header = subtitles.VTT_HEADER if kind == "vtt" else ""
    number = 0
    for number, segment in enumerate((each for delta in deltas for each in delta.segments), 1):
        if kind == "text":
            yield f"{label}{' '.join(segment.text.split())}\n"
        elif kind == "srt":
            yield subtitles.srt_cue(number, segment)
        else:
            yield (header if number == 1 else "") + subtitles.vtt_cue(segment)
    if not number:
        yield f"{label}\n" if kind == "text" else header


def json_record(name: str, transcription: Transcription) -> str:
    record = dataclasses.asdict(transcription)
    del record["position"], record["request_id"]
    if not transcription.partial:
        del record["partial"]
    return json_line({"file": name} | record)
