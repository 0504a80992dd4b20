"""Holds the words' times against the speech, to find what the model skipped or made up.

Whisper often ends a window before its last sentence, and sometimes passes over one in the middle.
Nothing in its tokens shows that.
"""

from collections.abc import Sequence

from tokenloom_gateway.audio.samples import RATE
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.clips import Clip
from tokenloom_gateway.speech.segments import Segment

_LEAST_PHRASE = RATE // 2
# The speech that can lie between the end of one word and the end of the next.
_MOST_BETWEEN_WORDS, _MORE_A_BYTE, _BYTES_A_DIGIT = RATE * 3 // 4, RATE // 20, 6
_PAUSE = RATE
_LEAST_FOR_A_WORD, _LONGEST_WORD = RATE // 25, RATE
_EARLY, _LATE = RATE // 8, RATE  # How far from the end of a word the pause after it can be.
_NO_WORD = RATE // 3  # The sound that lingers after a word, and too little for another.
_FULL_WINDOW, _LONG_TAIL = 15 * RATE, 2 * RATE
_EDGE = RATE // 5  # A phrase's only word may be timed this far outside it.


def holes(clip: Clip, segments: Sequence[Segment]) -> list[Span]:
    """Spans from the end of one word to the end of the next with too much speech for one word."""
    found, start, before = [], clip.start - _EDGE, ""
    words = [(word.span.end, word.text.strip()) for each in segments for word in each.words]
    for end, text in (*words, (clip.span.end + _EDGE, "")):
        hole, inner = Span(start, end), Span(start, end - _EDGE)
        skipped = any(p.within(inner) == p and p.length >= _LEAST_PHRASE for p in clip.phrases)
        if not (clip.skips or text):
            skipped |= len(clip.samples) >= _FULL_WINDOW and hole.length > _LONG_TAIL
        if skipped or clip.speech_in(hole) > _most_speech(before, text):
            found.append(hole)
        start, before = end, text
    return found


def _most_speech(before: str, word: str) -> int:
    """Punctuation may stand for a pause, which in a noisy room is taken for speech."""
    size = len(word.encode()) + _BYTES_A_DIGIT * sum(map(str.isdigit, word))
    pause = _PAUSE if before and not before[-1].isalnum() else 0
    return _MOST_BETWEEN_WORDS + _MORE_A_BYTE * size + pause


def is_fuller(clip: Clip, new: Sequence[Segment], old: Sequence[Segment]) -> bool:
    """Whether it has more words, and leaves less speech in holes."""
    words = [sum(len(segment.words) for segment in each) for each in (new, old)]
    return words[0] > words[1] and (not old or _missed(clip, new) < _missed(clip, old))


def _missed(clip: Clip, segments: Sequence[Segment]) -> int:
    return sum(map(clip.speech_in, holes(clip, segments)))


def spoken(clip: Clip, segments: Sequence[Segment]) -> list[Segment]:
    """Leaves out those that the speech has no room for, unless it would then lack text."""

    def is_invented(segment: Segment) -> bool:
        room = Span(segment.span.start - _LEAST_FOR_A_WORD, segment.span.end + _LEAST_FOR_A_WORD)
        others = [each for each in segments if each is not segment]
        if clip.speech_in(room) >= _LEAST_FOR_A_WORD * len(segment.words):
            return False
        # One that is marked stays beside a hole, as the only sign that something is missing.
        allowed = 0 if segment.heard.unreliable else _missed(clip, segments) + _NO_WORD
        return _missed(clip, others) <= allowed

    return [segment for segment in segments if not (clip.skips and is_invented(segment))]


def around(clip: Clip, segments: Sequence[Segment], hole: Span) -> tuple[slice, Clip]:
    """The segments that the hole lies inside, and the part of the clip between all the others."""
    first = sum(segment.span.end <= hole.start for segment in segments)
    # A first word that is very long has been stretched over the hole.
    stop = max(
        first,
        sum(
            each.span.start < hole.end - _LONGEST_WORD or each.words[0].span.end < hole.end
            for each in segments
        ),
    )
    start, end = clip.span
    if first:
        start = clip.cut_beside(segments[first - 1].span.end, 0, _NO_WORD)
    if stop < len(segments):
        end = clip.cut_beside(segments[stop].span.start, _EARLY, _EARLY)
    return slice(first, stop), clip.part(start, max(start, end))


def split_at(clip: Clip, hole: Span) -> list[Clip]:
    """Two parts, with the hole at the start of the second, or else filling the first."""
    if clip.speech_in(Span(clip.start, hole.start)) > _LEAST_PHRASE:
        return clip.split(clip.cut_near(hole.start, _EARLY, _LATE))
    if clip.speech_in(Span(hole.end, clip.span.end)) > _LEAST_PHRASE:
        return clip.split(clip.cut_near(hole.end, _LATE, 0))
    return clip.halves()
