"""Follows a speaker: a guess at what is being said, and final segments at each pause.

Final segments depend on the audio alone. Guesses fill the time between them, so a busy worker
makes for fewer guesses and not for a growing delay.
"""

import numpy as np

from tokenloom.v1.transcription_pb2 import TranscribeResponse
from tokenloom_gateway.speech import activity, fallback, windows
from tokenloom_gateway.speech.activity import BLOCK, Activity, Span
from tokenloom_gateway.speech.audio.feed import Feed
from tokenloom_gateway.speech.audio.samples import RATE, Samples
from tokenloom_gateway.speech.runner import ClipOptions
from tokenloom_gateway.speech.segments import Segment
from tokenloom_gateway.speech.silero import FRAME, Floats
from tokenloom_gateway.speech.transcript import Deltas, Transcript
from tokenloom_gateway.speech.windows import MARGIN, WINDOW, Clip, Window

_GUESS_EVERY, _LOOK_EVERY = RATE // 2, RATE // 4  # While someone speaks, and until then.
_LEAST_NEW = 3 * FRAME
# Once the speech has gone on for that long, a pause of this length ends it.
_PAUSES = ((0, 18 * FRAME), (6 * RATE, 8 * FRAME), (12 * RATE, 4 * FRAME))
_LONGEST_WAIT = 96 * FRAME  # For speech to begin, before the position moves on.
# More than anyone says. On speech that breaks off, a model may repeat itself until it is stopped.
_TOKENS, _TOKENS_A_SECOND = 24, 20


async def follow(feed: Feed, transcript: Transcript) -> Deltas:
    yield transcript.report()
    state = transcript.config.voice_state  # At `position`.
    voice, due = Activity(transcript.caller, state), _GUESS_EVERY
    while len(feed) or not feed.ended:
        transcript.duration = transcript.position + len(feed)
        waiting = len(feed) - voice.length
        ended = feed.ended and not waiting
        if window := finished(voice.probabilities, voice.length, transcript.skips, ended):
            found = await _read(feed, window, transcript)
            up_to_the_cut = Activity(transcript.caller, state)
            await up_to_the_cut.extend(feed.read(0, window.end))
            feed.drop(window.end)
            delta = transcript.settle(window, found)
            delta.voice_state = state = up_to_the_cut.state
            voice, due = Activity(transcript.caller, state), _GUESS_EVERY
            yield delta
        elif waiting >= _LEAST_NEW or feed.ended:
            count = min(waiting if feed.ended else waiting // FRAME * FRAME, BLOCK)
            await voice.extend(feed.read(voice.length, count))
        elif voice.length >= due:
            window = windows.whole(voice.probabilities, voice.length, skips=True)
            due = voice.length + (_GUESS_EVERY if window.pieces else _LOOK_EVERY)
            yield await _guess(feed, window, transcript) if window.pieces else transcript.report()
        else:
            await feed.wait_for_more_than(len(feed))
    yield transcript.report(last=True)


def finished(probabilities: Floats, length: int, skips: bool, ended: bool) -> Window | None:
    """The first window, once it is known. Later audio never changes the answer."""

    def until(end: int) -> Window:
        return windows.whole(probabilities[: -(-end // FRAME)], end, skips)

    if skips and length >= _LONGEST_WAIT and not until(_LONGEST_WAIT).pieces:
        return Window([], probabilities[:0], _LONGEST_WAIT - MARGIN)
    for pause in activity.pauses(probabilities[: min(length, WINDOW) // FRAME]):
        if spoken := activity.phrases(probabilities[: pause.start // FRAME]):
            lasted = pause.start - spoken[0].start
            needed = min(enough for after, enough in _PAUSES if lasted >= after)
            if pause.length >= needed:
                return until(pause.start + needed // 2)
    if length > WINDOW:
        before = probabilities[: WINDOW // FRAME]
        return until(activity.best_cut(before, Span(WINDOW * 2 // 3, WINDOW), WINDOW))
    return until(length) if ended else None


async def _read(feed: Feed, window: Window, transcript: Transcript) -> list[Segment]:
    async def previous() -> str:
        return transcript.language

    if not window.pieces:
        return []
    clip = Clip(_samples(feed, window), window.probabilities, transcript.skips)
    refiner = transcript.refiner(True, transcript.config.num_beams or 1, _most_tokens(window))
    return await refiner.read(clip, previous)


async def _guess(feed: Feed, window: Window, transcript: Transcript) -> TranscribeResponse:
    options = ClipOptions(transcript.language, most_tokens=_most_tokens(window))
    heard = await transcript.runner.hear(_samples(feed, window), options)
    if fallback.is_silence(heard, transcript.no_speech_threshold):
        return transcript.report()
    return transcript.guess(window, heard)


def _samples(feed: Feed, window: Window) -> Samples:
    return np.concatenate([feed.read(piece.start, piece.length) for piece in window.pieces])


def _most_tokens(window: Window) -> int:
    return _TOKENS + _TOKENS_A_SECOND * window.length // RATE
