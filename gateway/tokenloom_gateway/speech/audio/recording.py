"""Takes in a whole file and keeps its samples on disk, so memory does not grow with its length."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tokenloom.runtime.errors import invalid
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import FairSemaphore
from tokenloom_gateway.speech.audio.ffmpeg import Blocks, decode_file
from tokenloom_gateway.speech.audio.samples import RATE, SAMPLE_BYTES, Samples, from_bytes
from tokenloom_gateway.speech.audio.spool import CallThread, Spool, SpoolFile

_TURN_SECONDS = 0.02  # Files take turns, so that hours of audio do not hold up a clip.
_DECODERS = 2  # More would only take the GIL from the event loop.


@dataclass(frozen=True)
class Recording:
    _file: SpoolFile
    _thread: CallThread

    def __len__(self) -> int:
        return self._file.size // SAMPLE_BYTES

    async def read(self, start: int, count: int) -> Samples:
        data = await self._thread.run(self._file.read, start * SAMPLE_BYTES, count * SAMPLE_BYTES)
        return from_bytes(data)


class Recorder:
    def __init__(self, spool: Spool, max_hours: float):
        self._spool = spool
        self._max_hours = max_hours
        self._turns = FairSemaphore(_DECODERS)

    @contextlib.asynccontextmanager
    async def record(
        self, chunks: AsyncIterator[bytes], pcm: RawPcm | None, caller: Caller
    ) -> AsyncIterator[Recording]:
        """All is decoded first, so a bad file is refused before a worker spends time on it."""
        with CallThread() as thread:
            take = thread.clean_up.enter_context(self._spool.room.claim(caller.name))
            upload = SpoolFile(self._spool, take, "the file")
            samples = SpoolFile(self._spool, take, "the decoded audio")
            thread.clean_up.callback(upload.close)
            thread.clean_up.callback(samples.close)
            async for chunk in chunks:
                await thread.run(upload.append, chunk)
            blocks = decode_file(await thread.run(upload.at, 0), pcm, self._check_duration)
            thread.clean_up.callback(blocks.close)
            more = True
            while more:
                async with self._turns.held(caller):
                    more = await thread.run(self._take_turn, blocks, samples)
            await thread.run(upload.close)
            yield Recording(samples, thread)

    def _take_turn(self, blocks: Blocks, samples: SpoolFile) -> bool:
        end = time.monotonic() + _TURN_SECONDS
        for block in blocks:
            self._check_duration((samples.size + len(block)) / SAMPLE_BYTES / RATE)
            samples.append(block)
            if time.monotonic() > end:
                return True
        return False

    def _check_duration(self, seconds: float) -> None:
        if seconds > self._max_hours * 3600:
            raise invalid(
                f"the audio is longer than the limit of {self._max_hours:g} hours; "
                "split it, or raise the gateway's --max-audio-hours"
            )
