"""The benchmark's tables."""

import random
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from benchmarks.batch_jobs import batch
from benchmarks.comparison import OURS, Engines, Rounds, heading, ratio, row
from benchmarks.memory import peak_mib
from benchmarks.peers import SCORING_BATCH
from benchmarks.service import Service
from benchmarks.workload import Job, Prose

PROMPT_TOKENS, NEW_TOKENS = 32, 64


@dataclass(frozen=True)
class Bench:
    service: Service
    peers: Engines
    prose: Prose
    rounds: int

    @property
    def engines(self) -> Engines:
        return {OURS: [self.service], **self.peers}

    def job(self, streams: int, **settings: Any) -> Job:
        return Job([self.prose.take(PROMPT_TOKENS) for _ in range(streams)], NEW_TOKENS, **settings)


def start_up(bench: Bench) -> None:
    """Must come first, while the service has answered nothing."""
    service = bench.service
    jobs = [Job([bench.prose.take(PROMPT_TOKENS)], 16) for _ in range(10)]
    times = [f"{service.timed('generate', job)[0] * 1000:.0f}" for job in jobs]
    code = "import time; t = time.time(); from tokenloom import Client; print(time.time() - t)"
    imported = float(subprocess.check_output([sys.executable, "-c", code]))
    heading("Start-up", "measure", "value")
    row("`serve` until SERVING", f"{service.start_seconds:.1f} s")
    row("the first ten requests, 32 + 16 tokens", f"{', '.join(times)} ms")
    row("the worker's peak memory so far", peak_mib(service.worker_process))
    row("importing the client", f"{imported:.2f} s")


def _side_by_side(bench: Bench, title: str, sizes: list[int], beams: int) -> None:
    heading(
        f"{title}, {PROMPT_TOKENS} + {NEW_TOKENS} tokens: generated tokens a second",
        *("streams", *bench.engines),
        *(f"against {peer}" for peer in bench.peers),
        "rows equal to transformers'",
    )
    for streams in sizes:
        job = partial(bench.job, streams, beams=beams)
        rounds = Rounds(bench.engines, "generate", job, bench.rounds)
        assert all(len(ids) == NEW_TOKENS for rows in rounds.results.values() for ids in rows)
        row(
            streams,
            *(rounds.rate(name, streams * NEW_TOKENS) for name in bench.engines),
            *map(rounds.speed_up, bench.peers),
            rounds.agreement("transformers"),
        )


def greedy(bench: Bench) -> None:
    _side_by_side(bench, "Greedy", [1, 8, 32, 64], beams=1)
    print(f"\nThe gateway's peak memory so far: {peak_mib(bench.service.gateway_process)}")


def beams(bench: Bench) -> None:
    _side_by_side(bench, "3 beams", [8], beams=3)


def sampling(bench: Bench) -> None:
    """Each run has prompts of its own, or the later ones would find theirs in the prefix cache."""
    ways = {
        "greedy": {},
        "top-k 50, top-p 0.7": {"top_k": 50, "top_p": 0.7},
        "top-p 0.95": {"top_p": 0.95},
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(bench.rounds):
        for name, settings in ways.items():
            seconds[name].append(
                bench.service.timed("generate", bench.job(64, sampling=settings))[0]
            )
    heading("Sampling at 64 streams", "decoding", "tokens a second", "against greedy")
    for name, times in seconds.items():
        row(name, f"{64 * NEW_TOKENS / median(times):.0f}", ratio(seconds["greedy"], times))


def scoring(bench: Bench) -> None:
    """It is long enough to even out noise by itself, so it runs once."""
    chance = random.Random(0)
    lines = [bench.prose.take(chance.randint(5, 200)) for _ in range(256)]
    tokens = sum(len(line.ids) for line in lines)
    (peer,) = bench.peers["transformers"]
    ours, totals = bench.service.timed("score", lines)
    heading(
        f"Scoring 256 lines of 5 to 200 tokens, {tokens} in all, once",
        *(
            "engine",
            "tokens a second",
            f"{OURS} against it",
            "largest difference in a line's total",
        ),
    )
    row(OURS, f"{tokens / ours:.0f}", "", "")
    by_length = sorted(range(len(lines)), key=lambda index: len(lines[index].ids))
    for name, order in (("in order", range(len(lines))), ("sorted by length", by_length)):
        theirs, expected = peer.timed("score", [lines[index] for index in order])
        gap = max(abs(totals[index] - total) for index, total in zip(order, expected, strict=True))
        name = f"transformers, padded batches of {SCORING_BATCH}, {name}"
        row(name, f"{tokens / theirs:.0f}", f"{theirs / ours:.2f}x", f"{gap:.4f}")


def prefix(bench: Bench) -> None:
    cold, warm = [], []
    for _ in range(bench.rounds):
        shared = bench.prose.take(800).text
        for times, cached in ((cold, 0), (warm, 800)):
            ending = bench.prose.take(8).text.strip()
            seconds, usage = bench.service.timed("first_token", f"{shared} {ending}")
            assert cached - 16 <= usage.cached_tokens <= cached
            times.append(seconds)
    heading(
        "Time to first token: an 800-token prefix and about 8 new tokens",
        "first",
        "repeated",
        "gain",
    )
    row(f"{median(cold) * 1000:.0f} ms", f"{median(warm) * 1000:.0f} ms", ratio(cold, warm))


SECTIONS = {each.__name__: each for each in (greedy, sampling, beams, scoring, prefix, batch)}
