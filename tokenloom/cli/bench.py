"""`tokenloom bench`: loads a deployment and reports what its callers would see."""

import asyncio
import contextlib
import math
import random
import signal
import string
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import click

from tokenloom.cli import connection, reporting
from tokenloom.cli.options import SECONDS, Number, option, settings_from
from tokenloom.cli.printing import table, write, write_json
from tokenloom.client.aio import AsyncClient
from tokenloom.client.results import TokenloomError, Usage

_PERCENTILES = (50, 90, 95, 99)
_LATENCIES = {
    "time_to_first_token_ms": "First token",
    "later_turns_time_to_first_token_ms": "  of later turns",
    "inter_token_latency_ms": "Between tokens",
    "e2e_request_latency_ms": "Whole request",
}
_COUNT = click.IntRange(1, 1_000_000)


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    rate: float | None  # Arrivals a second. None: each as soon as there is a place.
    prompt_tokens: int
    max_new_tokens: int
    timeout: float
    turns: int
    system_tokens: int


@dataclass
class Timing:
    """In seconds. A request that had to wait for a place at its `rate` counts that wait too."""

    first_token: float = 0.0
    gaps: list[float] = field(default_factory=list)  # One for each later token.
    whole: float = 0.0
    usage: Usage | None = None
    error: TokenloomError | None = None
    earlier_tokens: int = 0  # Of its prompt, those of its conversation's earlier turns.
    earlier_cached: int = 0
    answer: list[int] = field(default_factory=list)


def _letters(count: int) -> str:
    """Each is at least one token, and no two such texts start alike for the prefix cache."""
    return " ".join(random.choices(string.ascii_letters, k=count))


async def time_one(
    client: AsyncClient, workload: Workload, start: float, ids: list[int] | None = None
) -> Timing:
    timing, last = Timing(), 0.0
    deltas = client.stream(
        ids or _letters(workload.prompt_tokens),
        truncate_prompt_tokens=None if ids else workload.prompt_tokens,
        max_new_tokens=workload.max_new_tokens,
        ignore_eos=True,
        timeout=workload.timeout,
    )
    try:
        async for delta in deltas:
            if tokens := len(delta.token_ids):
                now = time.perf_counter()
                if last:
                    timing.gaps += [(now - last) / tokens] * tokens
                else:
                    timing.first_token = now - start
                last = now
                timing.answer += delta.token_ids if ids else ()
            timing.usage = delta.usage
    except TokenloomError as error:
        timing.error = error
    timing.whole = time.perf_counter() - start
    return timing


class Conversations:
    """Each turn's prompt is the last one, its answer and a new message, as token ids."""

    def __init__(self, workload: Workload, letters: list[int]):
        self._workload, self._letters = workload, letters
        self._system = random.choices(letters, k=workload.system_tokens)

    async def hold(self, client: AsyncClient, start: float, done: Callable[[Timing], None]) -> None:
        """One conversation, which ends at its first failure."""
        past: list[int] = []
        for _ in range(self._workload.turns):
            said = past + random.choices(self._letters, k=self._workload.prompt_tokens)
            timing = await time_one(client, self._workload, start, self._system + said)
            cached = timing.usage.cached_tokens - len(self._system) if timing.usage else 0
            timing.earlier_tokens, timing.earlier_cached = len(past), min(max(cached, 0), len(past))
            past, timing.answer, start = said + timing.answer, [], time.perf_counter()
            done(timing)
            if timing.error:
                return


async def run(
    clients: Sequence[AsyncClient],
    workload: Workload,
    conversations: Conversations | None,
    done: Callable[[Timing], None],
) -> None:
    places = asyncio.Semaphore(workload.concurrency)

    async def send(client: AsyncClient, start: float) -> None:
        if conversations:
            await conversations.hold(client, start, done)
        else:
            done(await time_one(client, workload, start))
        places.release()

    due = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for client in islice(cycle(clients), workload.requests):
            await asyncio.sleep(due - time.perf_counter())
            await places.acquire()
            group.create_task(send(client, due if workload.rate else time.perf_counter()))
            due += random.expovariate(workload.rate) if workload.rate else 0


def spread(seconds: list[float]) -> dict[str, float] | None:
    """In milliseconds. A percentile is the least value that so many in a hundred do not exceed."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    values = {"mean": math.fsum(ordered) / len(ordered)}
    values |= {f"p{p}": ordered[math.ceil(len(ordered) * p / 100) - 1] for p in _PERCENTILES}
    return {name: round(value * 1000, 2) for name, value in (values | {"max": ordered[-1]}).items()}


def summarise(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    """Failed requests count only as failures."""
    good = [timing for timing in timings if not timing.error]
    usages = [timing.usage for timing in good if timing.usage]
    prompt = sum(usage.prompt_tokens for usage in usages)
    cached = sum(usage.cached_tokens for usage in usages)
    generated = sum(usage.generated_tokens for usage in usages)
    later = [timing for timing in good if timing.earlier_tokens]
    earlier = sum(timing.earlier_tokens for timing in later)
    found = sum(timing.earlier_cached for timing in later)
    return {
        "completed": len(good),
        "failed": dict(Counter(timing.error.code.name for timing in timings if timing.error)),
        "seconds": round(seconds, 3),
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "cached_share": round(cached / prompt, 4) if prompt else None,
        "earlier_turns_cached_share": round(found / earlier, 4) if earlier else None,
        "generated_tokens": generated,
        "requests_per_second": round(len(good) / seconds, 2),
        "prompt_tokens_per_second": round(prompt / seconds, 1),
        "generated_tokens_per_second": round(generated / seconds, 1),
        "time_to_first_token_ms": spread([timing.first_token for timing in good]),
        "later_turns_time_to_first_token_ms": spread([timing.first_token for timing in later]),
        "inter_token_latency_ms": spread([gap for timing in good for gap in timing.gaps]),
        "e2e_request_latency_ms": spread([timing.whole for timing in good]),
    }


def describe(summary: dict[str, Any]) -> str:
    failed = "".join(f", {count} failed with {code}" for code, count in summary["failed"].items())
    text = (
        "{completed} requests completed in {seconds:.1f} s{failures}\n"
        "{requests_per_second} requests, {generated_tokens_per_second} generated tokens and "
        "{prompt_tokens_per_second} prompt tokens a second\n"
    ).format(**summary, failures=failed)
    if (cached := summary["cached_share"]) is not None:
        earlier = summary["earlier_turns_cached_share"]
        text += f"{cached:.1%} of the prompt tokens came from a cache"
        text += "\n" if earlier is None else f", and {earlier:.1%} of the earlier turns\n"
    spreads = {title: summary[name] for name, title in _LATENCIES.items() if summary[name]}
    if not spreads:
        return text
    rows = [(title, *(f"{ms:.1f}" for ms in each.values())) for title, each in spreads.items()]
    return f"{text}\n{table(('Milliseconds', *next(iter(spreads.values()))), rows)}"


@click.command()
@option(
    "--address",
    metavar="HOST:PORT",
    required=True,
    help="The gateway to load, or several separated by commas, to fail over between.",
)
@connection.access_flags
@option("--model", show_default="the gateway's only model", help="A model that the gateway serves.")
@option(
    "--requests",
    type=_COUNT,
    default=100,
    help="How many to send or, with --turns, how many conversations to hold.",
)
@option("--concurrency", type=_COUNT, default=16, help="The most that are open at once.")
@option(
    "--connections",
    type=click.IntRange(1, 1024),
    default=1,
    help="How many to send over. Each reaches one gateway process.",
)
@option(
    "--rate",
    type=Number(0.001, 10**9),
    show_default="as fast as they finish",
    help="Requests a second, arriving at random.",
)
@option(
    "--prompt-tokens", type=_COUNT, default=32, help="The length of each random prompt or message."
)
@option("--max-new-tokens", type=_COUNT, default=64, help="The length of each answer.")
@option(
    "--turns",
    type=_COUNT,
    default=1,
    help="Requests in a row, each with all before it as its start.",
)
@option(
    "--system-tokens",
    type=click.IntRange(0, 1_000_000),
    default=0,
    help="The length of a start that all prompts share.",
)
@option("--timeout", type=SECONDS, default=300, help="Seconds to allow for each request.")
@option("--json", "as_json", is_flag=True, help="Print the figures as a line of JSON.")
def bench(as_json: bool, **flags: Any) -> int:
    """Stream requests from a deployment, and print throughput and latency percentiles.

    Ctrl-C ends the run early and reports what had finished.
    """
    workload = settings_from(Workload, flags)
    with connection.client(flags):
        timings, seconds, whole = asyncio.run(_measure(workload, flags))
    figures = summarise(timings, seconds)
    reporting.current().close()
    if as_json:
        write_json(figures)
    else:
        write(describe(figures))
    errors = {timing.error.code: timing.error for timing in timings if timing.error}
    for error in errors.values():
        reporting.current().failed(str(error))
    return int(bool(errors)) if whole else 128 + signal.SIGINT


async def _measure(workload: Workload, flags: dict[str, Any]) -> tuple[list[Timing], float, bool]:
    """The last result is whether it ran to its end."""
    timings: list[Timing] = []

    def done(timing: Timing) -> None:
        timings.append(timing)
        reporting.current().progress(
            "Sending requests", len(timings), workload.requests * workload.turns
        )

    async with contextlib.AsyncExitStack() as stack:
        clients = []
        for _ in range(flags["connections"]):
            client = AsyncClient(**connection.access(flags), model=flags["model"] or "")
            clients.append(await stack.enter_async_context(client))
            # Not counted. It opens the connection, and shows a fault in the flags only once.
            if error := (await time_one(client, workload, 0)).error:
                raise error
        conversations = None
        if workload.turns > 1 or workload.system_tokens:
            conversations = Conversations(workload, await client.tokenize(_letters(1000)))
        start, whole = time.perf_counter(), False
        with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C.
            await run(clients, workload, conversations, done)
            whole = True
        return timings, time.perf_counter() - start, whole
