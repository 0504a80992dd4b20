"""Chooses the audio that the model hears at once: up to 30 s of speech, less its long pauses."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from tokenloom_gateway.speech import activity
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE, Samples
from tokenloom_gateway.speech.silero import FRAME, Floats

WINDOW = 30 * RATE
MARGIN = 16 * FRAME  # Kept on each side of a pause that is skipped, for faint edges of words.
_LONGEST_PAUSE = 2 * RATE  # A shorter one is heard as it is, so most clips are heard unchanged.
_EARLIEST_JOINT = 22 * RATE  # From here on, a skipped pause is the best place to end a window.
_LONGEST_SPAN = 120 * RATE  # Sparse speech is not held back for longer, to fill a window.


@dataclass(frozen=True)
class Window:
    """Its samples count from where the last window ended."""

    pieces: list[Span]  # They are heard end to end. None: there is no speech.
    probabilities: Floats  # Of the pieces' frames.
    end: int

    @property
    def length(self) -> int:
        return sum(piece.length for piece in self.pieces)

    def place(self, heard: Span) -> Span:
        """Where a span of what was heard lies in the audio."""
        start = self._place(heard.start + 1) - 1  # At a joint, a start belongs to the later piece.
        return Span(start, max(self._place(heard.end), start))

    def place_word(self, heard: Span) -> Span:
        """No word lasts through a skipped pause, so it gets the piece that has most of it."""
        joints = pairwise([0, *accumulate(piece.length for piece in self.pieces)])
        most = max((heard.within(Span(*each)) for each in joints), key=lambda each: each.length)
        return self.place(most if most.length else heard)

    def _place(self, sample: int) -> int:
        for piece in self.pieces[:-1]:
            if sample <= piece.length:
                return piece.start + sample
            sample -= piece.length
        return self.pieces[-1].start + sample

    def cut(self) -> "Window":
        """As much as fits, up to a pause."""
        joints = accumulate(piece.length for piece in self.pieces)
        left = max((joint for joint in joints if _EARLIEST_JOINT <= joint <= WINDOW), default=0)
        left = left or activity.best_cut(self.probabilities, Span(WINDOW // 2, WINDOW), WINDOW)
        end = self._place(left)
        pieces = [piece.within(Span(0, end)) for piece in self.pieces if piece.start < end]
        return Window(pieces, self.probabilities[: left // FRAME], end)


def whole(probabilities: Floats, length: int, skips: bool) -> Window:
    """Of all the audio, whether it fits or not. Without `skips`, all is taken for speech."""
    pieces = _pieces(activity.phrases(probabilities), length) if skips else [Span(0, length)]
    kept = [probabilities[piece.start // FRAME : -(-piece.end // FRAME)] for piece in pieces]
    return Window(pieces, np.concatenate([probabilities[:0], *kept]), length)


def first(probabilities: Floats, length: int, skips: bool, ended: bool) -> Window | None:
    """None if it takes more audio to tell."""
    window = whole(probabilities, length, skips)
    if window.length > WINDOW:
        return window.cut()
    if ended:
        return window
    last = window.pieces[-1].end if window.pieces else 0
    if length >= _LONGEST_SPAN and last < length:
        return Window(window.pieces, window.probabilities, length - MARGIN)
    return None


def _pieces(phrases: list[Span], length: int) -> list[Span]:
    pieces: list[Span] = []
    before = 0  # The end of the last phrase.
    for phrase in phrases:
        if phrase.start - before > _LONGEST_PAUSE:
            start = phrase.start - MARGIN
        else:
            start = pieces.pop().start if pieces else 0
        pieces.append(Span(start, phrase.end + MARGIN))
        before = phrase.end
    if pieces and length - before <= _LONGEST_PAUSE:
        pieces[-1] = Span(pieces[-1].start, length)
    return pieces


@dataclass(frozen=True)
class Clip:
    """One row's audio: a window, or a part of it. Times are samples from the window's start."""

    samples: Samples
    probabilities: Floats
    skips: bool = True  # Unset: there may be speech where none was found.
    start: int = 0

    @property
    def span(self) -> Span:
        return Span(self.start, self.start + len(self.samples))

    @cached_property
    def phrases(self) -> list[Span]:
        return [
            Span(self.start + start, self.start + end).within(self.span)
            for start, end in activity.phrases(self.probabilities)
        ]

    @property
    def speech(self) -> int:
        return self.speech_in(self.span) if self.skips else len(self.samples)

    def speech_in(self, span: Span) -> int:
        return sum(phrase.within(span).length for phrase in self.phrases)

    def cut_near(self, time: int, before: int, after: int) -> int:
        """The best place to cut from `before` samples before the time to `after` after it."""
        toward = time - self.start
        allowed = Span(toward - before, toward + after).within(Span(0, len(self.samples)))
        return self.start + activity.best_cut(self.probabilities, allowed, toward)

    def pause_near(self, time: int, before: int, after: int) -> int | None:
        """Like `cut_near`, but only in a pause."""
        cut, pauses = self.cut_near(time, before, after), activity.pauses(self.probabilities)
        return cut if any(start <= cut - self.start < end for start, end in pauses) else None

    def part(self, start: int, end: int) -> "Clip":
        """It must start on the edge of a frame."""
        first, last = start - self.start, end - self.start
        frames = slice(first // FRAME, -(-last // FRAME))
        return Clip(self.samples[first:last], self.probabilities[frames], self.skips, start)

    def split(self, *cuts: int) -> list["Clip"]:
        """The parts that have speech."""
        edges = [self.start, *cuts, self.span.end]
        return [part for part in map(self.part, edges, edges[1:]) if part.speech]

    def halves(self) -> list["Clip"]:
        reach = len(self.samples) // 4
        return self.split(self.cut_near(self.span.middle, reach, reach))
