"""Follows a speaker: a guess at what is being said, and final segments at each pause.

Final segments depend on the audio alone. Guesses fill the time between them, so a busy worker
makes for fewer guesses and not for a growing delay.
"""

from tokenloom.v1.transcription_pb2 import TranscribeResponse
from tokenloom_gateway.audio.feed import Feed
from tokenloom_gateway.audio.samples import RATE
from tokenloom_gateway.speech import pauses
from tokenloom_gateway.speech.segments import WINDOW
from tokenloom_gateway.speech.transcript import Deltas, Transcript

_GUESS_EVERY = RATE * 3 // 4


async def follow(feed: Feed, transcript: Transcript) -> Deltas:
    def dated(delta: TranscribeResponse) -> TranscribeResponse:
        delta.duration = (transcript.position + len(feed)) / RATE
        return delta

    yield dated(transcript.report())
    told = transcript.position  # The caller has heard of the audio up to here.
    while len(feed) or not feed.ended:
        samples = feed.first(WINDOW + 1)
        start, end = transcript.position, transcript.position + len(samples)
        if silence := pauses.leading_silence(samples):
            feed.drop(silence)
            transcript.position += silence
        elif (pause := pauses.first_pause(samples[:WINDOW])) or len(samples) > WINDOW or feed.ended:
            (delta,) = [each async for each in transcript.advance(samples[:pause], live=True)]
            feed.drop(transcript.position - start)
            told = transcript.position
            yield dated(delta)
        elif end - told >= _GUESS_EVERY:
            told = end
            yield dated(
                transcript.report()
                if pauses.is_steady(samples)
                else await transcript.guess(samples)
            )
        else:
            await feed.wait_for_more_than(len(samples))
    yield dated(transcript.report(last=True))
