"""The benchmark's table for Whisper, which has a service and peers of its own."""

import itertools
import random
from statistics import median

from benchmarks.comparison import OURS, Rounds, heading, row
from benchmarks.peers import Peer
from benchmarks.sections import Bench
from benchmarks.service import Service
from benchmarks.speech_peers import CTranslate2Whisper, TransformersWhisper
from benchmarks.workload import THREADS, Clip
from tests.support.speech import RATE, WHISPER_TINY, encode, passage
from tokenloom.runtime.hub import ModelSource, fetch

CLIPS = 16
_pauses = (0.3 + step / 1000 for step in itertools.count())


def mixed_clips(count: int = CLIPS) -> list[Clip]:
    """Of 1 to 7 sentences. No two calls pause alike, so none is served from a cache."""
    pause = next(_pauses)
    spoken = [passage(1 + index % 7, first=index, pause=pause) for index in range(count)]
    random.Random(0).shuffle(spoken)
    return [Clip(samples, encode(samples)) for samples in spoken]


def transcription(bench: Bench) -> None:
    folder = fetch(ModelSource.parse(WHISPER_TINY), weights=True)
    with Service(bench.service.backend, WHISPER_TINY) as service:
        service.launch()
        peers = {
            "transformers": [Peer(TransformersWhisper, folder, size) for size in (CLIPS, 1)],
            "CTranslate2": [Peer(CTranslate2Whisper, folder, n) for n in (1, THREADS)],
        }
        for peer in (setup for setups in peers.values() for setup in setups):
            service.enter_context(peer).timed("transcribe", mixed_clips(2))  # Warm-up.
        service.timed("transcribe", mixed_clips(2))
        rounds = Rounds({OURS: [service], **peers}, "transcribe", mixed_clips, bench.rounds)

    lengths = [len(clip.samples) / RATE for clip in rounds.jobs[0]]
    heading(
        f"{WHISPER_TINY}, {CLIPS} clips of {min(lengths):.0f} to {max(lengths):.0f} s, "
        f"{sum(lengths):.0f} s in all: seconds taken",
        *rounds.seconds,
        *(f"against {peer}" for peer in peers),
        "clips equal to transformers'",
    )
    row(
        *(f"{median(seconds):.1f}" for seconds in rounds.seconds.values()),
        *map(rounds.speed_up, peers),
        rounds.agreement("transformers"),
    )
