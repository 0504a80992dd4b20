"""The command's flags, and its run from warm-up to report."""

import asyncio
import contextlib
import dataclasses
import signal
import time
from typing import Any

import click

from tokenloom.cli import remote, reporting
from tokenloom.cli.bench import load, summary
from tokenloom.cli.options import SECONDS, Number, option
from tokenloom.cli.printing import write, write_json
from tokenloom.client.aio import AsyncClient

_COUNT = click.IntRange(1, 1_000_000)


@click.command()
@option(
    "--address",
    metavar="HOST:PORT",
    required=True,
    help="The gateway to load, or several separated by commas, to fail over between.",
)
@remote.access_flags
@option("--model", show_default="the gateway's only model", help="A model that the gateway serves.")
@option("--requests", type=_COUNT, default=100, help="How many to send.")
@option("--concurrency", type=_COUNT, default=16, help="The most that are open at once.")
@option(
    "--rate",
    type=Number(0.001, 10**9),
    show_default="as fast as they finish",
    help="Requests a second, arriving at random.",
)
@option("--prompt-tokens", type=_COUNT, default=32, help="The length of each random prompt.")
@option("--max-new-tokens", type=_COUNT, default=64, help="The length of each answer.")
@option("--timeout", type=SECONDS, default=300, help="Seconds to allow for each request.")
@option("--json", "as_json", is_flag=True, help="Print the figures as a line of JSON.")
def bench(as_json: bool, **flags: Any) -> int:
    """Stream requests from a deployment, and print throughput and latency percentiles.

    Ctrl-C ends the run early and reports what had finished.
    """
    names = (field.name for field in dataclasses.fields(load.Workload))
    workload = load.Workload(**{name: flags[name] for name in names})
    with remote.client(flags):
        timings, seconds = asyncio.run(_measure(workload, flags))
    figures = summary.summarise(timings, seconds)
    reporting.current().close()
    if as_json:
        write_json(figures)
    else:
        write(summary.describe(figures))
    errors = {timing.error.code: timing.error for timing in timings if timing.error}
    for error in errors.values():
        reporting.current().failed(str(error))
    return 128 + signal.SIGINT if len(timings) < workload.requests else int(bool(errors))


async def _measure(
    workload: load.Workload, flags: dict[str, Any]
) -> tuple[list[load.Timing], float]:
    timings: list[load.Timing] = []

    def done(timing: load.Timing) -> None:
        timings.append(timing)
        reporting.current().progress("Sending requests", len(timings), workload.requests)

    async with AsyncClient(**remote.access(flags), model=flags["model"] or "") as client:
        # Not counted. It opens the connection, and shows a fault in the flags only once.
        if error := (await load.time_one(client, workload, 0)).error:
            raise error
        start = time.perf_counter()
        with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C.
            await load.run(client, workload, done)
        return timings, time.perf_counter() - start
