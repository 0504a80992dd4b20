"""The samples of one row: a window's, or a part of them that is heard again."""

from dataclasses import dataclass
from functools import cached_property

from tokenloom_gateway.speech import activity
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import Samples
from tokenloom_gateway.speech.silero import FRAME, Floats


@dataclass(frozen=True)
class Clip:
    """Every time that goes in or comes out is in samples from the window's beginning."""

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
