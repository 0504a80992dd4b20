"""How far a live transcription falls behind a speaker who talks in real time."""

import difflib
import time
from collections.abc import Iterator
from itertools import accumulate
from statistics import median

from benchmarks.bench import Bench
from benchmarks.comparison import heading, row
from benchmarks.service import Service
from tests.support import speech
from tokenloom import Client, Transcription

CHUNK_SECONDS = 0.1


def _timed_deltas(client: Client, data: bytes) -> list[tuple[float, Transcription]]:
    """Each delta, with how many seconds of the audio had been spoken when it came."""
    size, start = round(2 * speech.RATE * CHUNK_SECONDS), time.perf_counter()

    def speaker() -> Iterator[bytes]:
        for count, offset in enumerate(range(0, len(data), size), 1):
            time.sleep(max(start + count * CHUNK_SECONDS - time.perf_counter(), 0))
            yield data[offset : offset + size]

    deltas = client.transcribe_live(speaker(), sample_rate=speech.RATE, language="en")
    return [(time.perf_counter() - start, delta) for delta in deltas]


def _lags(deltas: list[tuple[float, Transcription]]) -> list[float]:
    """The age of the newest audio that had any text, just before each delta replaced that text."""
    covered = [0.0, *(d.partial.end if d.partial else d.position for _, d in deltas)]
    return [
        now - before for (now, _), before in zip(deltas, accumulate(covered, max), strict=False)
    ]


def live(bench: Bench) -> None:
    """It takes as long as the speech, so it runs once."""
    sentences = bench.sizes.sentences
    heading(
        f"{sentences} sentences live on {speech.WHISPER_TINY}: seconds behind the speaker",
        *("speech", "text, median", "text, worst", "final text, median", "words right"),
    )
    spoken = speech.words(" ".join(speech.sentences(sentences)))
    with Service(speech.WHISPER_TINY, *bench.worker_flags) as service:
        service.launch()
        for name, pause in (("with pauses", 0.4), ("with none added", 0)):
            with Client(service.address) as client:
                deltas = _timed_deltas(client, speech.passage(sentences, pause=pause).tobytes())
            lags = _lags(deltas)
            finals = [now - segment.end for now, delta in deltas for segment in delta.segments]
            heard = speech.words("".join(delta.text for _, delta in deltas))
            matches = difflib.SequenceMatcher(None, spoken, heard).get_matching_blocks()
            right = f"{sum(match.size for match in matches)}/{len(spoken)}"
            row(name, f"{median(lags):.2f}", f"{max(lags):.2f}", f"{median(finals):.2f}", right)
