"""Chooses the audio to hear again for a hole in a window's text, and the segments it replaces."""

from collections.abc import Sequence

from tokenloom_gateway.audio.samples import RATE
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.clips import Clip
from tokenloom_gateway.speech.coverage import LONE_PAUSE, LONGEST_WORD, NO_WORD, is_lone
from tokenloom_gateway.speech.segments import Segment
from tokenloom_gateway.speech.silero import FRAME

_EARLY, _LATE = RATE // 8, RATE  # How far from the end of a word the pause after it can be.


def around(clip: Clip, segments: Sequence[Segment], hole: Span) -> tuple[slice, Clip, list[Clip]]:
    """The segments to replace, the part of the clip between all the others, and that in pieces."""
    first = sum(segment.span.end <= hole.start for segment in segments)
    # A first word that is very long has been stretched over the hole.
    begun = (
        each.span.start < hole.end - LONGEST_WORD or each.words[0].span.end < hole.end
        for each in segments
    )
    stop = max(first, sum(begun))
    if lone := [p for p in clip.phrases if p.within(hole) == p and is_lone(clip, p)]:
        # Its word may have been written with the next sentence, and must not come twice.
        stop = min(max(stop, first + 1), len(segments))
    inside, part = _between_pauses(clip, segments, first, stop)
    if lone:
        edges = lone[0].start - LONE_PAUSE // 2, lone[-1].end + LONE_PAUSE // 2
        parts = part.split(*(e // FRAME * FRAME for e in edges if part.start < e < part.span.end))
    else:
        parts = [part] if part.speech < clip.speech else _split_at(clip, hole)
    return inside, part, [each for each in parts if 0 < each.speech < clip.speech]


def _between_pauses(
    clip: Clip, segments: Sequence[Segment], first: int, stop: int
) -> tuple[slice, Clip]:
    """Takes in more segments until a pause parts them from the rest. A word's time is too rough
    to cut at: the word would be lost, or come twice.
    """
    start = end = None
    while first and not (start := clip.pause_near(segments[first - 1].span.end, 0, NO_WORD)):
        first -= 1
    while stop < len(segments):
        if end := clip.pause_near(segments[stop].span.start, NO_WORD, 0):
            break
        stop += 1
    start = start or clip.start
    return slice(first, stop), clip.part(start, max(start, end or clip.span.end))


def _split_at(clip: Clip, hole: Span) -> list[Clip]:
    """In two: at a pause on either side of the hole, or else near the middle."""
    for cut in (clip.pause_near(hole.start, _EARLY, _LATE), clip.pause_near(hole.end, _LATE, 0)):
        if cut and len(parts := clip.split(cut)) == 2:
            return parts
    return clip.halves()
