"""The benchmark's table for Whisper, which has a service and peers of its own."""

import itertools
import random
from functools import partial
from statistics import median

from benchmarks.bench import Bench, folder
from benchmarks.comparison import OURS, Rounds, heading, row
from benchmarks.peers.process import Peer
from benchmarks.service import Service
from benchmarks.workload import THREADS, Clip
from tests.support.speech import RATE, WHISPER_TINY, encode, passage

_pauses = (0.3 + step / 1000 for step in itertools.count())


def mixed_clips(count: int) -> list[Clip]:
    """Of 1 to 7 sentences. No two calls pause alike, so none is served from a cache."""
    pause = next(_pauses)
    spoken = [passage(1 + index % 7, first=index, pause=pause) for index in range(count)]
    random.Random(0).shuffle(spoken)
    return [Clip(samples, encode(samples)) for samples in spoken]


def transcription(bench: Bench) -> None:
    count = bench.sizes.clips
    setups = {"transformers": (count, 1), "CTranslate2": (1, THREADS)}
    classes = {"transformers": "TransformersWhisper", "CTranslate2": "CTranslate2Whisper"}
    with Service(WHISPER_TINY, *bench.worker_flags) as service:
        service.launch()
        peers = {
            name: [
                service.enter_context(
                    Peer(f"benchmarks.peers.whisper:{classes[name]}", folder(WHISPER_TINY), setup)
                )
                for setup in setups[name]
            ]
            for name in bench.peer_names(able=setups)
        }
        engines = {OURS: [service], **peers}
        Rounds(engines, "transcribe", partial(mixed_clips, 2), 1)  # Warm-up.
        rounds = Rounds(engines, "transcribe", partial(mixed_clips, count), bench.rounds)

    lengths = [len(clip.samples) / RATE for clip in rounds.jobs[0]]
    heading(
        f"{WHISPER_TINY}, {count} clips of {min(lengths):.0f} to {max(lengths):.0f} s, "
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
