"""Writes a transcription as a SubRip or WebVTT file."""

import html
import re
from collections.abc import Iterable, Iterator

from tokenloom.client.cues import CueLimits, cues
from tokenloom.client.transcripts import Transcription

FORMATS = ("srt", "vtt")
# A player may look past a space or a line break for the rest of a tag.
_SRT_MARKUP = re.compile(r"<(?=\s*/?\s*[A-Za-z])|\{(?=[\\\n])|--(?=>)")


def to_subtitles(
    transcription: Transcription,
    format: str = "srt",
    *,
    max_line_width: int = CueLimits.max_line_width,
    max_line_count: int = CueLimits.max_line_count,
    max_cue_seconds: float = CueLimits.max_cue_seconds,
) -> str:
    """The text of an "srt" or "vtt" file. Transcribe with `word_timestamps` for the best times."""
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be 'srt' or 'vtt'")
    limits = CueLimits(max_line_width, max_line_count, max_cue_seconds)
    return "".join(stream([transcription], format, limits))


def stream(deltas: Iterable[Transcription], format: str, limits: CueLimits) -> Iterator[str]:
    """The file, a cue at a time."""
    header = "WEBVTT\n\n" if format == "vtt" else ""
    for number, cue in enumerate(cues(deltas, limits), 1):
        times, text = f"{clock(cue.start)} --> {clock(cue.end)}", "\n".join(cue.lines)
        if format == "vtt":
            yield f"{header}{times}\n{html.escape(text, quote=False)}\n\n"
        else:
            # SubRip has no escapes, so an invisible character breaks up what a player would obey.
            text = _SRT_MARKUP.sub("\\g<0>\N{WORD JOINER}", text)
            yield f"{number}\n{times.replace('.', ',')}\n{text}\n\n"
        header = ""
    if header:
        yield header


def clock(milliseconds: int) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:03}"
