"""Where the speech and the pauses are, by the voice-activity model's probabilities."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tokenloom_gateway.admission import slices
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.speech.audio.samples import RATE, Samples
from tokenloom_gateway.speech.silero import FRAME, Detector, Floats

BLOCK = 128 * FRAME  # The most to listen to in one turn: a few milliseconds of work.
_QUIET, _SURE = 0.3, 0.5
_LEAST_SURE_FRAMES = 5  # The onset of a beep can have four.
_LONGEST_BREATH = RATE * 3 // 10  # A shorter pause does not end a phrase.
_BEST_PAUSE, _PAUSE_WORTH = RATE, 10  # A second of pause is worth cutting ten seconds further off.


class Span(NamedTuple):
    start: int  # In samples.
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def middle(self) -> int:
        return (self.start + self.end) // 2

    def within(self, other: "Span") -> "Span":
        """Of no length if they do not meet."""
        start = max(self.start, other.start)
        return Span(start, max(min(self.end, other.end), start))


class Activity:
    """The chance of speech in each frame from some point on."""

    def __init__(self, caller: Caller, state: bytes = b""):
        """`state` is the model's at that point. With none, it is slow to hear speech in noise."""
        self.probabilities: Floats = np.zeros(0)
        self.length = 0  # In samples.
        self._detector = Detector(state)
        self._caller = caller

    @property
    def state(self) -> bytes:
        return self._detector.state

    async def extend(self, samples: Samples) -> None:
        """Only the last samples of all may end inside a frame."""
        for start in range(0, len(samples), BLOCK):
            block = samples[start : start + BLOCK]
            listen = partial(self._detector.probabilities, np.pad(block, (0, -len(block) % FRAME)))
            more = await slices.in_thread(listen, self._caller)
            self.probabilities = np.concatenate([self.probabilities, more])
            self.length += len(block)


def pauses(probabilities: Floats) -> list[Span]:
    """However short, and at the ends too."""
    return _runs(probabilities < _QUIET)


def phrases(probabilities: Floats) -> list[Span]:
    joined: list[Span] = []
    for run in _runs(probabilities >= _QUIET):
        if joined and run.start - joined[-1].end < _LONGEST_BREATH:
            run = Span(joined.pop().start, run.end)
        joined.append(run)
    sure = probabilities >= _SURE
    return [
        each
        for each in joined
        if sure[each.start // FRAME : each.end // FRAME].sum() >= _LEAST_SURE_FRAMES
    ]


def best_cut(probabilities: Floats, allowed: Span, toward: int) -> int:
    """The edge of a frame in a long pause near `toward`; or with no pause, the least sure one."""

    def worth(pause: Span) -> int:
        distance = abs(pause.within(allowed).middle - toward)
        return _PAUSE_WORTH * min(pause.length, _BEST_PAUSE) - distance

    if found := [pause for pause in pauses(probabilities) if pause.within(allowed).length]:
        return max(found, key=worth).within(allowed).middle // FRAME * FRAME
    first = min(allowed.start // FRAME, len(probabilities) - 1)
    return (first + int(probabilities[first : allowed.end // FRAME + 1].argmin())) * FRAME


def _runs(frames: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(frames, prepend=False, append=False)) * FRAME
    return [Span(*pair) for pair in edges.reshape(-1, 2).tolist()]
