"""Goes through a whole recording, one window at a time."""

import contextlib

from tokenloom.runtime.errors import invalid
from tokenloom.v1.transcription_pb2 import TranscribeResponse, TranscriptionConfig
from tokenloom_gateway.audio.recording import Recording
from tokenloom_gateway.audio.samples import RATE
from tokenloom_gateway.speech import pauses
from tokenloom_gateway.speech.segments import WINDOW
from tokenloom_gateway.speech.transcript import Deltas, Transcript


async def read_through(
    recording: Recording, transcript: Transcript, config: TranscriptionConfig
) -> Deltas:
    def dated(delta: TranscribeResponse) -> TranscribeResponse:
        delta.duration = len(recording) / RATE
        return delta

    if transcript.position > len(recording):
        raise invalid(
            f"start is {config.start:g} s, and the audio ends at {len(recording) / RATE:g} s"
        )
    yield dated(transcript.report())
    is_long = len(recording) > WINDOW
    timestamps = config.timestamps or is_long
    while transcript.position < len(recording):
        samples = await recording.read(transcript.position, WINDOW + 1)
        if is_long and pauses.is_audible(samples) and (silence := pauses.leading_silence(samples)):
            transcript.position += silence  # Or the model would start a segment in the silence.
            continue
        deltas = transcript.advance(samples, timestamps=timestamps, partials=config.partials)
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                yield dated(delta)
    yield dated(transcript.report(last=True))
