"""Holds the words' times against the speech, to find what the model skipped or made up.

Whisper often ends a window before its last sentence, and sometimes passes over one in the middle.
Nothing in its tokens shows that.
"""

from collections.abc import Sequence

from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.segments import Segment, Word
from tokenloom_gateway.speech.silero import FRAME
from tokenloom_gateway.speech.windows import Clip

LONGEST_WORD = RATE
NO_WORD = RATE // 3  # The sound that lingers after a word, and too little for another.
LONE_PAUSE = RATE * 9 // 10  # On each side of a lone phrase.
_LEAST_PHRASE, _LEAST_LONE = RATE // 2, RATE // 4  # A shorter sound may well be a cough.
# The speech that can lie between the end of one word and the end of the next.
_MOST_BETWEEN_WORDS, _MORE_A_BYTE, _BYTES_A_DIGIT = RATE * 3 // 4, RATE // 20, 6
_MORE_AFTER_PUNCTUATION = RATE
_LEAST_FOR_A_WORD = RATE // 25
_FULL_WINDOW, _LONG_TAIL = 15 * RATE, 2 * RATE
_EDGE = RATE // 5  # A phrase's only word may be timed this far outside it.
_EARLY, _LATE = RATE // 8, RATE  # How far from the end of a word the pause after it can be.


def holes(clip: Clip, segments: Sequence[Segment]) -> list[Span]:
    """Spans from the end of one word to the end of the next with too much speech for one word."""
    found, start, before = [], clip.start - _EDGE, ""
    words = [
        (word.span.end, word.text.strip())
        for segment in segments
        for at, word in enumerate(segment.words)
        if not (at + 1 < len(segment.words) and _is_stray(clip, word, segment.words[at + 1]))
    ]
    telling = [p for p in clip.phrases if p.length >= _LEAST_PHRASE or is_lone(clip, p)]
    for end, text in (*words, (clip.span.end + _EDGE, "")):
        hole, inner = Span(start, end), Span(start, end - _EDGE)
        skipped = any(phrase.within(inner) == phrase for phrase in telling)
        if not (clip.skips or text):  # The tail may hold speech that is too faint for a phrase.
            skipped |= len(clip.samples) >= _FULL_WINDOW and hole.length > _LONG_TAIL
        if skipped or clip.speech_in(hole) > _most_speech(before, text):
            found.append(hole)
        start, before = end, text
    return found


def is_lone(clip: Clip, phrase: Span) -> bool:
    """As a one-word answer is."""
    around = Span(phrase.start - LONE_PAUSE, phrase.end + LONE_PAUSE)
    return _LEAST_LONE <= phrase.length == clip.speech_in(around) < LONGEST_WORD


def _is_stray(clip: Clip, word: Word, following: Word) -> bool:
    """Of a sentence after a lone phrase that was passed over, the first word is aligned with it."""
    lone = any(p.within(word.span).length and is_lone(clip, p) for p in clip.phrases)
    return lone and word.text[-1].isalnum() and following.span.start - word.span.end > LONE_PAUSE


def _most_speech(before: str, word: str) -> int:
    """Punctuation may stand for a pause, which in a noisy room is taken for speech."""
    size = len(word.encode()) + _BYTES_A_DIGIT * sum(map(str.isdigit, word))
    pause = _MORE_AFTER_PUNCTUATION if before and not before[-1].isalnum() else 0
    return _MOST_BETWEEN_WORDS + _MORE_A_BYTE * size + pause


def is_fuller(clip: Clip, new: Sequence[Segment], old: Sequence[Segment]) -> bool:
    """Whether it has no fewer words, and leaves less speech in holes."""
    words = [sum(len(segment.words) for segment in each) for each in (new, old)]
    return words[0] >= max(words[1], 1) and (not old or _missed(clip, new) < _missed(clip, old))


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
        allowed = 0 if segment.heard.unreliable else _missed(clip, segments) + NO_WORD
        return _missed(clip, others) <= allowed

    return [segment for segment in segments if not (clip.skips and is_invented(segment))]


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
