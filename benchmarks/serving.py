"""What serving costs: the transport, long prompts among streams, and a second worker."""

import asyncio
import time
from functools import partial
from itertools import pairwise

import numpy as np

from benchmarks import event_loop
from benchmarks.bench import Bench, folder, prose
from benchmarks.comparison import Rounds, heading, ratio, row, spread
from benchmarks.peers.process import Peer
from benchmarks.service import Service
from benchmarks.sizes import Sizes
from benchmarks.workload import MODEL

PAUSE_SECONDS = 1  # From one long prompt's answer until the next is sent.


def overhead(bench: Bench) -> None:
    with Peer("benchmarks.bare_engine:BareEngine", folder(MODEL), bench.worker_flags) as bare:
        engines = {"the service": [bench.service], "the bare engine": [bench.warm(bare)]}
        heading(
            f"The service and its engine, {bench.sizes.shape}: generated tokens a second",
            *("streams", *engines, "kept", "rows equal"),
        )
        for streams in bench.sizes.few_streams:
            job = partial(bench.job, streams)
            rounds = Rounds(engines, "generate", job, bench.rounds_at(streams))
            pair = "the bare engine", "the service"
            rates = (rounds.rate(name, streams * bench.sizes.new_tokens) for name in engines)
            row(streams, *rates, rounds.speed_up(*pair), rounds.agreement(*pair))


async def _gaps(service: Service, sizes: Sizes, disturbed: bool) -> tuple[list[float], list[float]]:
    """In milliseconds: gaps once every stream has begun, and each long prompt's wait."""
    times: list[list[float]] = [[] for _ in range(sizes.gap_streams)]
    waits, begun = [], asyncio.Event()

    async def stream(own: list[float]) -> None:
        text, length = prose().take(sizes.prompt_tokens).text, sizes.longest_output
        async for delta in service.client.stream(text, max_new_tokens=length, ignore_eos=True):
            if delta.token_ids:
                own.append(time.perf_counter())
            if all(times):
                begun.set()

    streams = asyncio.gather(*map(stream, times))
    while disturbed and not streams.done():
        await begun.wait()
        text, start = prose().take(sizes.long_prompt).text, time.perf_counter()
        await service.first_token(text)
        waits.append(1000 * (time.perf_counter() - start))
        await asyncio.wait([streams], timeout=PAUSE_SECONDS)
    await streams
    start = max(own[0] for own in times)
    return [1000 * (b - a) for own in times for a, b in pairwise(own) if a >= start], waits


def gaps(bench: Bench) -> None:
    service, sizes = bench.service, bench.sizes
    runs: dict[bool, list[tuple[list[float], list[float]]]] = {False: [], True: []}
    for _ in range(bench.long_rounds):
        for disturbed, own in runs.items():
            own.append(event_loop.run(_gaps(service, sizes, disturbed)))
    heading(
        f"Milliseconds between tokens at {sizes.gap_streams} streams",
        *("", "median", "p99", "p99 against alone", "a long prompt's first token"),
    )
    tails = {key: [np.percentile(found, 99) for found, _ in own] for key, own in runs.items()}
    for disturbed, own in runs.items():
        row(
            f"with {sizes.long_prompt}-token prompts arriving" if disturbed else "alone",
            spread([np.median(found) for found, _ in own]),
            spread(tails[disturbed]),
            ratio(tails[True], tails[False]) if disturbed else "",
            spread([wait for _, waits in own for wait in waits]) if disturbed else "",
        )


def workers(bench: Bench) -> None:
    streams = bench.sizes.crowd
    engines = {
        "one worker": [bench.serve("--threads=1")],
        "two workers": [bench.serve("--threads=1", workers=2)],
    }
    rounds = Rounds(engines, "generate", partial(bench.job, streams), bench.long_rounds)
    heading(
        f"Workers of one thread, {streams} streams, {bench.sizes.shape}: generated tokens a second",
        *(*engines, "gain"),
    )
    rates = (rounds.rate(name, streams * bench.sizes.new_tokens) for name in engines)
    row(*rates, rounds.speed_up(*engines))
