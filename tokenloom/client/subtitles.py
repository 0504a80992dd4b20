"""Writes segments as the cues of SubRip and WebVTT files."""

import html
import re

from tokenloom.client.transcripts import Segment

VTT_HEADER = "WEBVTT\n\n"
_SRT_MARKUP = re.compile(r"<(?=/?[A-Za-z])|\{(?=\\)|--(?=>)")


def _clock(seconds: float, mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, fraction = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{mark}{fraction:03}"


def _cue(segment: Segment, mark: str, text: str) -> str:
    end = max(segment.end, segment.start + 0.001)  # A cue must end after it starts.
    line = " ".join(text.split())  # An empty line would end the cue.
    return f"{_clock(segment.start, mark)} --> {_clock(end, mark)}\n{line}\n\n"


def srt_cue(number: int, segment: Segment) -> str:
    """SubRip has no escapes, so an invisible character breaks up what a player would obey."""
    text = _SRT_MARKUP.sub("\\g<0>\N{WORD JOINER}", segment.text)
    return f"{number}\n{_cue(segment, ',', text)}"


def vtt_cue(segment: Segment) -> str:
    return _cue(segment, ".", html.escape(segment.text, quote=False))
