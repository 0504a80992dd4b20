"""What a transcription sends and reads, across as many calls as it takes. No I/O."""

import re

from tokenloom.client.results import TokenloomError
from tokenloom.client.retries import Retries
from tokenloom.client.tapes import HeldTape
from tokenloom.client.transcripts import Transcription, read_transcription
from tokenloom.v1 import transcription_pb2 as pb


class Upload:
    """A file. A new call sends it all again, and asks for what follows the last final segment."""

    method = "TranscribeUpload"

    def __init__(self, config: pb.TranscriptionConfig, retries: Retries, rewinds: bool):
        self.config = config  # At any moment, what would take the answer up from there.
        self.offset = 0  # Of the first byte that a new call sends.
        self.retries = retries
        self.done = False
        self._rewinds = rewinds
        self._has_text = False

    def receive(self, delta: pb.TranscribeResponse) -> Transcription:
        if delta.position > self.config.start:
            self.retries.progressed()
            self.config.start = delta.position
            self.config.previous_language = delta.language or self.config.previous_language
            self.config.voice_state = delta.voice_state
            self.config.fingerprint = delta.fingerprint or self.config.fingerprint
        if self._has_text:  # A new call would leave out the space before its first segment.
            delta.text = "".join(segment.text for segment in delta.segments)
        self._has_text |= bool(delta.text)
        self.done = delta.HasField("usage")
        return read_transcription(delta)

    def pause_after(self, error: TokenloomError) -> float:
        """Seconds to wait before the next call; or raises the error."""
        if not self._rewinds:
            raise error
        return self.retries.pause_after(error)


class LiveUpload(Upload):
    """Raw PCM is kept until its text is final. Any other form can start only at its header."""

    method = "TranscribeLive"

    def __init__(self, config: pb.TranscriptionConfig, retries: Retries, tape: HeldTape):
        super().__init__(config, retries, rewinds=True)
        self._tape = tape
        self._began = config.start

    def receive(self, delta: pb.TranscribeResponse) -> Transcription:
        if self.config.HasField("pcm"):
            pcm = self.config.pcm
            bits = int(re.sub(r"\D", "", pcm.encoding or "s16le") or 8)
            frames = max(round((delta.position - self._began) * pcm.sample_rate), 0)
            self.offset = frames * (pcm.channels or 1) * bits // 8
            self._tape.forget_before(self.offset)
        else:
            self._rewinds = False
            self._tape.keep_nothing()
        return super().receive(delta)
