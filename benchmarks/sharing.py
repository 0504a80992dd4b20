"""How callers share a worker: its places, and its prefix cache."""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks import event_loop
from benchmarks.bench import Bench, prose
from benchmarks.comparison import heading, ratio, row, spread
from benchmarks.sizes import Sizes
from benchmarks.workload import MODEL, SECOND_MODEL, THREADS
from tests.support.processes import Deployment
from tokenloom import AsyncClient

KEYS = "key-of-caller-a", "key-of-caller-b"
FLOOD_TOKENS = 1000
FOLLOW_UP = "Why is that?"


async def _waits(client: AsyncClient) -> list[float]:
    """Milliseconds for each of some one-token requests."""
    waits = []
    for _ in range(5):
        text, start = prose().take(8).text, time.perf_counter()
        await client.generate(text, max_new_tokens=1)
        waits.append(1000 * (time.perf_counter() - start))
    return waits


async def _sample(client: AsyncClient, count: int, new_tokens: int, begun: asyncio.Event) -> None:
    """Sets the event once every sample has a token."""
    options = {"num_sequences": count, "max_new_tokens": new_tokens, "ignore_eos": True}
    started = set()
    async for delta in client.stream(prose().take(8).text, temperature=1, seed=1, **options):
        started |= {output.index for output in delta.outputs}
        if len(started) == count:
            begun.set()


async def _rate(clients: list[AsyncClient], count: int, new_tokens: int) -> float:
    """Each caller finds the worker full of the one before."""
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for client in clients:
            group.create_task(_sample(client, count, new_tokens, begun := asyncio.Event()))
            await begun.wait()
    return len(clients) * count * new_tokens / (time.perf_counter() - start)


async def _share_places(address: str, places: int, bench: Bench) -> None:
    async with contextlib.AsyncExitStack() as stack:
        a, b = [await stack.enter_async_context(AsyncClient(address, api_key=k)) for k in KEYS]
        idle = await _waits(b)
        async with asyncio.TaskGroup() as group:
            flood = group.create_task(_sample(a, places, FLOOD_TOKENS, begun := asyncio.Event()))
            await begun.wait()
            others, own = await _waits(b), await _waits(a)
            flood.cancel()
        heading(
            f"Milliseconds for one token, beside key A's {places} samples of {FLOOD_TOKENS} tokens",
            *("on an idle worker", "for key B", "for key A"),
        )
        row(spread(idle), spread(others), spread(own))

        one, two, new_tokens = [], [], bench.sizes.new_tokens
        for _ in range(bench.long_rounds):
            one.append(await _rate([a], places, new_tokens))
            two.append(await _rate([a, b], places, new_tokens))
        heading(
            f"Callers that each ask for {places} samples of {new_tokens} tokens: tokens a second",
            *("one caller", "two callers", "kept"),
        )
        row(spread(one), spread(two), ratio(two, one))


def fairness(bench: Bench) -> None:
    places = 2 * bench.sizes.crowd
    with tempfile.TemporaryDirectory() as folder, Deployment() as service:
        (keys := Path(folder) / "keys").write_text("".join(f"{k} {4 * places}\n" for k in KEYS))
        flags = ("--threads", THREADS, "--max-sequences", places, *bench.worker_flags)
        service.serve("--model", MODEL, "--api-keys", keys, *flags)
        event_loop.run(_share_places(service.address, places, bench))


async def _converse(client: AsyncClient, sizes: Sizes) -> None:
    """Every first turn comes before any second one."""
    chats = []
    for index in range(2 * sizes.passages):
        # Lengths differ, so that the turns end at every place in a block.
        question = prose(SECOND_MODEL).take(2 * sizes.passage_tokens - 88 + index).text
        chat = [{"role": "user", "content": f"Summarise this: {question}"}]
        answer = await client.generate(chat, max_new_tokens=sizes.new_tokens // 2)
        reply = {"role": "assistant", "content": answer.text}
        chats.append([*chat, reply, {"role": "user", "content": FOLLOW_UP}])
    usages = [(await client.generate(chat, max_new_tokens=1)).usage for chat in chats]
    lengths = [usage.prompt_tokens for usage in usages]
    cached = [usage.cached_tokens for usage in usages]
    heading(
        f"The second turns of {len(chats)} conversations that take turns, on SmolLM2",
        *("prompt tokens", "from the cache", "in all"),
    )
    shares = [100 * found / length for found, length in zip(cached, lengths, strict=True)]
    row(spread(lengths), spread(shares, ".1f", "%"), f"{sum(cached) / sum(lengths):.1%}")


def conversations(bench: Bench) -> None:
    event_loop.run(_converse(bench.serve(model=SECOND_MODEL).client, bench.sizes))
