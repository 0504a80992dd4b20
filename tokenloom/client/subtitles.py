"""Cuts a transcription into cues that fit a screen, and writes them as SubRip or WebVTT."""

import html
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tokenloom.client import line_breaking
from tokenloom.client.line_breaking import Piece, break_cost, ends_sentence
from tokenloom.client.transcripts import Segment, Transcription

RANGES = {"max_line_width": (10, 200), "max_line_count": (1, 4), "max_cue_seconds": (1, 30)}
_LONG_PAUSE_MS = 1500
_SHORTEST_MS = 1000
_READING_MS = 60  # For a column: about 17 a second.
_GLIMPSE_MS = 15  # For a column. Nobody speaks so fast, so only words with wrong times need it.

# Costs, on the scale of `break_cost`.
_CUE = 1.0
_FULL_CUE = 2.0  # Times the square of the share that is filled, which evens cues out.
_ORPHAN = 8.0  # A part of a sentence that fills next to nothing.
_ORPHAN_SHARE = 0.25
_FLASH = 5.0  # A cue that the next one replaces at once.
_SENTENCE_INSIDE = 2.0
_SECOND_OF_PAUSE_INSIDE = 2.0
_FULL_LINE = 12.0  # As _FULL_CUE.

Spans = Callable[[int], Iterator[tuple[int, float]]]
FORMATS = ("srt", "vtt")
# A player may look past a space or a line break for the rest of a tag.
_SRT_MARKUP = re.compile(r"<(?=\s*/?\s*[A-Za-z])|\{(?=[\\\n])|--(?=>)")


@dataclass(frozen=True)
class CueLimits:
    max_line_width: int = 42  # In columns, of which a wide character takes two.
    max_line_count: int = 2
    max_cue_seconds: float = 7.0

    def __post_init__(self) -> None:
        for name, (least, most) in RANGES.items():
            value, whole = getattr(self, name), name != "max_cue_seconds"
            if not (isinstance(value, int if whole else int | float) and least <= value <= most):
                kind = "an integer" if whole else "a number"
                raise ValueError(f"{name} is {value!r}; it must be {kind} from {least} to {most}")


@dataclass(frozen=True)
class Cue:
    start: int  # Milliseconds.
    end: int
    lines: list[str]


def cues(deltas: Iterable[Transcription], limits: CueLimits) -> Iterator[Cue]:
    """Yields each cue once nothing later can change it, and what is held if the deltas fail."""
    cutter, source, duration = _Cutter(limits), iter(deltas), 0
    while True:
        try:
            delta = next(source)
        except StopIteration:
            break
        except BaseException:  # Ctrl-C is how a microphone's stream ends.
            yield from cutter.release(duration)
            raise
        for segment in delta.segments:
            yield from cutter.add(segment)
        yield from cutter.silent_until(round(delta.position * 1000))
        duration = round(delta.duration * 1000)
    yield from cutter.release(duration)


class _Cutter:
    """Holds back one cue, which the next segment may still join or cut short."""

    def __init__(self, limits: CueLimits):
        self._limits = limits
        self._longest = round(limits.max_cue_seconds * 1000)
        self._held: list[Piece] = []
        self._last: Piece | None = None
        self._language = ""
        self._screen_free = 0

    def add(self, segment: Segment) -> Iterator[Cue]:
        if not (new := line_breaking.graphemes(segment, self._last)):
            return
        yield from self.silent_until(new[0].start)
        if segment.language != self._language:
            yield from self.release(new[0].start)
        self._last, self._language = new[-1], segment.language
        pieces = line_breaking.unbreakable(self._held + new, self._limits.max_line_width)
        *done, self._held = groups = _cheapest(pieces, _cue_spans(pieces, self._limits))
        for group, following in zip(done, groups[1:], strict=True):
            yield self._show(group, following[0].start)

    def silent_until(self, time: int) -> Iterator[Cue]:
        """No later segment starts before this time."""
        if self._held:
            last = self._held[-1]
            open_until = last.end + (0 if ends_sentence(last) else _LONG_PAUSE_MS)
            if max(time, last.end) >= max(open_until, self._times(self._held, math.inf)[1]):
                yield from self.release(time)

    def release(self, until: int) -> Iterator[Cue]:
        if held := self._held:
            self._held = []
            yield self._show(held, until)

    def _show(self, pieces: list[Piece], until: int) -> Cue:
        start, self._screen_free = self._times(pieces, until)
        lines = _cheapest(pieces, _line_spans(pieces, self._limits.max_line_width))
        return Cue(start, self._screen_free, [line_breaking.text_of(line) for line in lines])

    def _times(self, pieces: list[Piece], until: float) -> tuple[int, int]:
        """A cue outlasts its speech if it takes longer to read, but only up to `until`."""
        start = max(pieces[0].start, self._screen_free)
        width = line_breaking.width_of(line_breaking.text_of(pieces))
        read = min(start + max(_SHORTEST_MS, width * _READING_MS), until)
        end = max(pieces[-1].end, int(read), start + max(width, 1) * _GLIMPSE_MS)
        return start, min(end, start + self._longest)


def _cheapest(pieces: list[Piece], spans: Spans) -> list[list[Piece]]:
    """The split of least total cost. `spans(first)` gives each possible stop, with its cost."""
    costs, firsts = [0.0] + [math.inf] * len(pieces), [0] * (len(pieces) + 1)
    for first in range(len(pieces)):
        for stop, cost in spans(first):
            if costs[first] + cost < costs[stop]:
                costs[stop], firsts[stop] = costs[first] + cost, first
    groups, stop = [], len(pieces)
    while stop:
        groups.append(pieces[firsts[stop] : stop])
        stop = firsts[stop]
    return groups[::-1]


def _break_costs(pieces: Sequence[Piece]) -> list[float]:
    """Before each piece, and after the last."""
    return [0, *itertools.starmap(break_cost, itertools.pairwise(pieces)), 0]


def _cue_spans(pieces: Sequence[Piece], limits: CueLimits) -> Spans:
    breaks = _break_costs(pieces)
    room = limits.max_line_width * limits.max_line_count

    def spans(first: int) -> Iterator[tuple[int, float]]:
        start, lines, inside = pieces[first].start, 1, 0.0
        width = line = pieces[first].width
        for stop in range(first + 1, len(pieces) + 1):
            cost = _CUE + breaks[stop] + inside + _FULL_CUE * (width / room) ** 2
            if breaks[first] or breaks[stop]:
                cost += _ORPHAN * max(1 - width / room / _ORPHAN_SHARE, 0)
            if stop == len(pieces):
                yield stop, cost
                return
            piece = pieces[stop]
            yield stop, cost + _FLASH * max(1 - (piece.start - start) / _SHORTEST_MS, 0)

            width += piece.spaced + piece.width
            if (line := line + piece.spaced + piece.width) > limits.max_line_width:
                lines, line = lines + 1, piece.width
            pause = piece.start - pieces[stop - 1].end
            too_long = piece.end - start > limits.max_cue_seconds * 1000
            if lines > limits.max_line_count or too_long or pause >= _LONG_PAUSE_MS:
                return
            inside += _SENTENCE_INSIDE * (not breaks[stop]) + _SECOND_OF_PAUSE_INSIDE * pause / 1000

    return spans


def _line_spans(pieces: Sequence[Piece], line_width: int) -> Spans:
    breaks = _break_costs(pieces)
    line_cost = sum(breaks) + _FULL_LINE * len(pieces)  # So that the fewest lines always win.

    def spans(first: int) -> Iterator[tuple[int, float]]:
        width = pieces[first].width
        for stop in range(first + 1, len(pieces) + 1):
            yield stop, line_cost + breaks[stop] + _FULL_LINE * min(width / line_width, 1) ** 2
            if stop < len(pieces):
                width += pieces[stop].spaced + pieces[stop].width
                if width > line_width:
                    return

    return spans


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
