"""How often a fleet reads a conversation again, and what a restart costs a long prompt."""

import asyncio
import os
import re
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import bench, event_loop
from benchmarks.comparison import heading, ratio, row, spread
from benchmarks.workload import LARGE_MODEL, SECOND_MODEL, THREADS, Prose
from tests.support.cluster import Cluster
from tests.support.processes import Deployment, free_port
from tests.support.simulated_fleet import Simulation
from tokenloom import AsyncClient, Client

WORKERS, CONVERSATIONS, TURNS = 4, 24, 6
SYSTEM_TOKENS, MESSAGE_TOKENS, NEW_TOKENS = 300, 40, 24
UNRELATED, UNRELATED_TOKENS, AT_ONCE = 96, 64, 24
LONG_TOKENS = 4000


def _generated(ports: list[int]) -> list[float]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    pages = (opener.open(f"http://127.0.0.1:{port}/metrics").read().decode() for port in ports)
    return [float(re.findall(r"generation_tokens_total{.*} (\S+)", page)[0]) for page in pages]


async def _talk(gateways: list[Any], system: str, tally: Counter[str], waits: list[float]) -> None:
    """Each conversation changes gateway at every turn. The system prompt counts as no turn."""

    async def hold(number: int) -> None:
        chat, earlier = [{"role": "system", "content": system}], 0
        for turn in range(TURNS):
            chat.append({"role": "user", "content": prose.take(MESSAGE_TOKENS).text})
            start, deltas = time.perf_counter(), []
            client = clients[(number + turn) % 2]
            async for delta in client.stream(chat, max_new_tokens=NEW_TOKENS):
                waits.extend([time.perf_counter() - start] if turn and not deltas else [])
                deltas.append(delta)
            usage = deltas[-1].usage
            assert usage
            tally.update(earlier=earlier, cached=min(max(usage.cached_tokens - shared, 0), earlier))
            earlier = usage.prompt_tokens + usage.generated_tokens - shared
            chat.append({"role": "assistant", "content": "".join(each.text for each in deltas)})

    prose = bench.prose(SECOND_MODEL)
    async with AsyncClient(gateways[0].address) as one, AsyncClient(gateways[1].address) as other:
        clients = one, other
        shared = len(await one.tokenize(f"<|im_start|>system\n{system}<|im_end|>\n"))
        await asyncio.gather(*map(hold, range(CONVERSATIONS)))


async def _unrelated_rate(gateways: list[Any]) -> float:
    prompts = [bench.prose(SECOND_MODEL).take(UNRELATED_TOKENS).text for _ in range(UNRELATED)]

    async def send(number: int) -> None:
        async with AsyncClient(gateways[number % 2].address) as client:
            while prompts:
                await client.generate(prompts.pop(), max_new_tokens=NEW_TOKENS, ignore_eos=True)

    start = time.perf_counter()
    await asyncio.gather(*map(send, range(AT_ONCE)))
    return UNRELATED * NEW_TOKENS / (time.perf_counter() - start)


def conversations(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        f"{CONVERSATIONS} chats of {TURNS} turns with one system prompt of {SYSTEM_TOKENS} tokens, "
        f"through 2 gateways to {WORKERS} workers of SmolLM2-135M",
        *("routing", "earlier turns from a cache", "the busiest worker, of its share"),
        *("first token of later turns", "seconds", "Redis commands a request"),
    )
    with Cluster(bench.folder(SECOND_MODEL)) as cluster:
        cluster.redis()
        cluster.tokenizer()
        ports = [free_port() for _ in range(WORKERS)]
        for port in ports:
            cluster.worker("--metrics-port", port, "--memory-fraction=auto/4")
        flags = {"on": "--prefix-routing", "off": "--no-prefix-routing"}
        pairs = {
            name: [cluster.gateway(flag), cluster.gateway(flag)] for name, flag in flags.items()
        }
        cluster.wait_for_workers(WORKERS, *pairs["on"], *pairs["off"])
        store = cluster.store()

        def commands() -> int:
            """Of those that requests cause: an idle fleet sends the others too."""
            counts = store.info("commandstats")
            weights = {"rpush": 4, "bitfield": 2, "lpos": 1, "lrem": 1}
            return sum(
                counts.get(f"cmdstat_{n}", {}).get("calls", 0) * w for n, w in weights.items()
            )

        for name, gateways in pairs.items():
            results = []
            for _ in range(rounds if name == "on" else 1):
                tally, waits = Counter[str](), list[float]()
                system = bench.prose(SECOND_MODEL).take(SYSTEM_TOKENS).text
                before, sent, start = _generated(ports), commands(), time.perf_counter()
                event_loop.run(_talk(gateways, system, tally, waits))
                seconds = time.perf_counter() - start
                work = [b - a for a, b in zip(before, _generated(ports), strict=True)]
                cached, busiest = tally["cached"] / tally["earlier"], max(work) / sum(work)
                each = (commands() - sent) / CONVERSATIONS / TURNS
                results.append((100 * cached, WORKERS * busiest, median(waits), seconds, each))
            forms = (".1f", "%"), (".2f", "x"), (".2f", " s"), (".0f", ""), (".1f", "")
            columns = zip(zip(*results, strict=True), forms, strict=True)
            row(name, *(spread(values, *form) for values, form in columns))

        heading(
            f"{UNRELATED} prompts of {UNRELATED_TOKENS} tokens with nothing in common, {AT_ONCE} "
            "at once: tokens a second",
            *("routing on", "off", "kept"),
        )
        rates: dict[str, list[float]] = {name: [] for name in pairs}
        for number in range(2 * rounds):
            for name in sorted(pairs, reverse=bool(number % 2)):
                rates[name].append(event_loop.run(_unrelated_rate(pairs[name])))
        row(spread(rates["on"]), spread(rates["off"]), ratio(rates["on"], rates["off"]))


def simulation(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        "Simulated: 6 conversations at once for each worker, and then 6 more, of 6 turns",
        *(
            "gateways",
            "workers",
            "replaced a minute",
            "earlier turns from a cache",
            "without routing",
        ),
        *("Redis commands a request", "a gateway's routing table"),
    )
    for gateways, workers, replaced in ((2, 4, 0.0), (4, 32, 0.1), (16, 256, 0.1)):
        on, off = (
            Simulation(gateways, workers, rounds=2, replaced=replaced, routing=routing).run()
            for routing in (True, False)
        )
        row(
            *(gateways, workers, f"{replaced:.0%}", f"{on.cached_share:.1%}"),
            *(
                f"{off.cached_share:.1%}",
                f"{on.commands:.1f}",
                f"{on.router_bytes / 2**20:.1f} MiB",
            ),
        )


def _first_token(cache: str, ids: list[int]) -> tuple[float, Any]:
    with Deployment() as deployment:
        deployment.serve("--model", LARGE_MODEL, "--threads", THREADS, "--prefix-cache-dir", cache)
        with Client(deployment.address) as client:
            start = time.perf_counter()
            deltas = client.stream(ids, max_new_tokens=8, logprobs=5, ignore_eos=True, timeout=3600)
            first, seconds = next(deltas), time.perf_counter() - start
            outputs = [delta.outputs[0] for delta in (first, *deltas)]
    return seconds, [pair for o in outputs for pair in zip(o.token_ids, o.logprobs, strict=True)]


def _drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).glob("*/*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        f"The first token of a prompt of {LONG_TOKENS} tokens on SmolLM2-1.7B, in a new process",
        *("computed", "read from disk", "sooner", "same tokens and log-probabilities", "on disk"),
    )
    ids = bench.prose(LARGE_MODEL).spread(1, LONG_TOKENS)[0]
    with tempfile.TemporaryDirectory() as cache:
        cold, expected = _first_token(cache, ids)
        warm = []
        for _ in range(rounds):
            _drop_from_page_cache(cache)
            warm.append(_first_token(cache, ids))
        size = sum(path.stat().st_size for path in Path(cache).glob("*/*/*"))
    seconds = [each for each, _ in warm]
    row(
        *(f"{cold:.1f} s", spread(seconds, ".2f", " s"), ratio([cold] * rounds, seconds)),
        *(all(answer == expected for _, answer in warm), f"{size / 2**30:.2f} GiB"),
    )
