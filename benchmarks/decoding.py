"""Sampling, scoring and the prefix cache, on GPT-2."""

import random
from functools import partial
from statistics import median

from benchmarks.bench import Bench, prose
from benchmarks.comparison import OURS, Rounds, heading, ratio, row
from benchmarks.workload import SCORING_BATCH


def sampled(bench: Bench) -> None:
    """Greedy GPT-2 repeats itself, which flatters drafts. Sampled text does not."""
    engines = {"on": [bench.service], "off": [bench.serve("--speculation=off")]}
    heading(
        f"GPT-2 sampled at temperature 1, {bench.sizes.shape}: generated tokens a second",
        *("streams", "with speculation", "without", "gain", "rows equal"),
    )
    for streams in bench.sizes.streams:
        job = partial(bench.job, streams, sampling={"temperature": 1, "seed": 1})
        rounds = Rounds(engines, "generate", job, bench.rounds_at(streams))
        rates = (rounds.rate(name, streams * bench.sizes.new_tokens) for name in engines)
        row(streams, *rates, rounds.speed_up("off", "on"), rounds.agreement("off", "on"))


def sampling(bench: Bench) -> None:
    """Each run has prompts of its own, or the later ones would find theirs in the prefix cache."""
    crowd = bench.sizes.crowd
    ways = {
        "greedy": {},
        "top-k 50, top-p 0.7": {"top_k": 50, "top_p": 0.7},
        "top-p 0.95": {"top_p": 0.95},
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(bench.rounds):
        for name, settings in ways.items():
            seconds[name].append(
                bench.service.timed("generate", bench.job(crowd, sampling=settings))[0]
            )
    heading(f"Sampling at {crowd} streams", "decoding", "tokens a second", "against greedy")
    for name, times in seconds.items():
        row(
            name,
            f"{crowd * bench.sizes.new_tokens / median(times):.0f}",
            ratio(seconds["greedy"], times),
        )


def scoring(bench: Bench) -> None:
    """It is long enough to even out noise by itself, so it runs once."""
    chance = random.Random(0)
    lines = [prose().take(chance.randint(5, 200)) for _ in range(bench.sizes.scored_lines)]
    tokens = sum(len(line.ids) for line in lines)
    ours, totals = bench.service.timed("score", lines)
    heading(
        f"Scoring {len(lines)} lines of 5 to 200 tokens, {tokens} in all, once",
        *(
            "engine",
            "tokens a second",
            f"{OURS} against it",
            "largest difference in a line's total",
        ),
    )
    row(OURS, f"{tokens / ours:.0f}", "", "")
    peers = bench.peers(bench.peer_names(able=["transformers"]))
    if not peers:
        return
    (peer,) = peers["transformers"]
    by_length = sorted(range(len(lines)), key=lambda index: len(lines[index].ids))
    for name, order in (("in order", range(len(lines))), ("sorted by length", by_length)):
        theirs, expected = peer.timed("score", [lines[index] for index in order])
        gap = max(abs(totals[index] - total) for index, total in zip(order, expected, strict=True))
        name = f"transformers, padded batches of {SCORING_BATCH}, {name}"
        row(name, f"{tokens / theirs:.0f}", f"{theirs / ours:.2f}x", f"{gap:.4f}")


def prefix(bench: Bench) -> None:
    cold, warm = [], []
    for _ in range(bench.rounds):
        shared = prose().take(800).text
        for times, cached in ((cold, 0), (warm, 800)):
            ending = prose().take(8).text.strip()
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
