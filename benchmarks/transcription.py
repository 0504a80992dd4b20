"""The benchmark's tables for Whisper, which has services and peers of its own."""

import itertools
import random
from functools import partial
from statistics import median

from benchmarks.bench import Bench, folder
from benchmarks.comparison import OURS, Rounds, heading, row, spread
from benchmarks.peers.process import Peer
from benchmarks.service import Service
from benchmarks.workload import THREADS, Clip
from tests.support import recordings
from tests.support.speech import RATE, WHISPER_BASE, WHISPER_TINY, encode, passage, words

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


class _Greedy(Service):
    """A service of its own, so that it finds no window of the recording already encoded."""

    async def write_down(self, recording: Clip) -> list[str]:
        return [(await self.client.transcribe(recording.file, num_beams=1)).text]


def recording(bench: Bench) -> None:
    """One long file with pauses and noise. No engine is told its language."""
    seeds, scripts = itertools.count(), []

    def make(seconds: int) -> Clip:
        samples, sentences = recordings.recording(next(seeds), seconds)
        scripts.append(" ".join(sentence.text for sentence in sentences))
        return Clip(samples, encode(samples))

    setups = {"greedy": (1, None), "greedy, batched": (1, 8), "5 beams, its default": (5, None)}
    seconds, peer_class = bench.sizes.recording_seconds, "benchmarks.peers.whisper:FasterWhisper"
    with (
        Service(WHISPER_BASE, *bench.worker_flags) as service,
        _Greedy(WHISPER_BASE, *bench.worker_flags) as greedy,
    ):
        service.launch()
        greedy.launch()
        ours = {f"{OURS}, 5 beams, its default": [service], f"{OURS}, greedy": [greedy]}
        peers = {
            f"faster-whisper, {how}": [
                service.enter_context(Peer(peer_class, folder(WHISPER_BASE), *setup))
            ]
            for how, setup in setups.items()
            if bench.peer_names(able=["CTranslate2"])  # The engine that it runs on.
        }
        engines = {**ours, **peers}
        Rounds(engines, "write_down", partial(make, 10), 1)  # Warm-up.
        scripts.clear()
        rounds = Rounds(engines, "write_down", partial(make, seconds), bench.rounds)

    spoken = sum(len(words(script)) for script in scripts)
    heading(
        f"{WHISPER_BASE}, one recording of {seconds} s with pauses and noise; {spoken} words",
        *("engine", "seconds taken", "word error rate"),
        *(f"{OURS}'s speed against it, by default", "greedy"),
    )
    for name in engines:
        errors = sum(map(recordings.word_errors, rounds.results[name], scripts))
        leads = (rounds.speed_up(name, own) if name in peers else "" for own in ours)
        row(name, spread(rounds.seconds[name], ".1f"), f"{errors / spoken:.1%}", *leads)
