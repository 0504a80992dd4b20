"""`tokenloom serve`: a gateway in this process, and the other roles as its children."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from tokenloom.cli import gateway_flags, options, server_flags, telemetry_flags, worker_flags
from tokenloom.cli.children import Child, as_flags, stop_all, supervising
from tokenloom.cli.fetching import fetch_draft, fetch_model
from tokenloom.cli.servers import redis_queue, run_until_signalled, unless_stopped, wait_for_redis
from tokenloom.runtime import rpc
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource
from tokenloom.runtime.stopping import Stop
from tokenloom.runtime.tasks import running
from tokenloom.runtime.trust import new_secret
from tokenloom_gateway.settings import GatewaySettings

_log = logging.getLogger(__name__)


@click.command()
@options.models
@options.option(
    "--redis-url",
    metavar="URL",
    show_default="the embedded queue",
    help="Pass batches through this Redis, so that other gateways and workers can join.",
)
@options.redis_prefix
@gateway_flags.flags
@worker_flags.flags
@server_flags.step_timeout
@server_flags.internal
@telemetry_flags.flags
def serve(models: tuple[ModelSource, ...], redis_url: str | None, **flags: Any) -> None:
    """Run the whole service: a gateway, a tokenizer worker and a worker for each model."""
    from tokenloom_gateway.access import Access

    reporter = telemetry_flags.start("gateway", flags)
    settings = options.settings_from(GatewaySettings, flags)
    worker_settings = worker_flags.settings_from(flags)
    access, trust = Access.read(settings), server_flags.trust(flags)
    if not (redis_url or trust.secret):  # No role but its own children has any business here.
        trust = dataclasses.replace(trust, secret=new_secret())
    rpc.check_port(settings.host, settings.port)
    if redis_url:
        wait_for_redis(redis_url)
    # Fetched once, here, so that every role reads the same revision.
    folders = {m.name: fetch_model(m, worker_settings) for m in models}
    worker_settings = fetch_draft(worker_settings, folders.values())
    arguments = {name: f"{name}={folder.absolute()}" for name, folder in folders.items()}
    shared = {n: flags[n] for n in ("log_level", "internal_tls_name", *server_flags.TLS_FILES)}
    shared |= telemetry_flags.for_children(flags)
    # Not as flags, which would show a secret or a password to every user of the host.
    hidden = {"TOKENLOOM_INTERNAL_SECRET": trust.secret, "TOKENLOOM_REDIS_URL": redis_url}
    environment = {name: value for name, value in hidden.items() if value}

    def start_worker(name: str) -> Child:
        values = dataclasses.asdict(worker_settings) | shared | {"model": arguments[name]}
        values["memory_fraction"] = worker_settings.memory_fraction / len(models)
        values |= {flag: flags[flag] for flag in ("redis_prefix", "step_timeout")}
        values["embedded_queue"] = None if redis_url else True
        values["drain_timeout"] = 0  # It is stopped once this gateway has drained.
        return Child(f"the worker for {name}", ["worker", *as_flags(values)], environment)

    async def run(children: list[Child], stop: Stop) -> None:
        # Workers take the longest to start, so all else is done meanwhile.
        children += (start_worker(name) for name in folders)
        workers = list(children)
        values = {"model": list(arguments.values()), "port": 0} | shared
        own = {name: value for name, value in environment.items() if "REDIS" not in name}
        tokenizer = Child("the tokenizer worker", ["tokenizer", *as_flags(values)], own)
        children.append(tokenizer)
        from tokenloom.runtime.queue.embedded import EmbeddedQueue
        from tokenloom_gateway.app import serving

        tokenizer_address = await unless_stopped(stop, asyncio.wrap_future(tokenizer.ready))
        queue = redis_queue(redis_url, flags["redis_prefix"]) if redis_url else EmbeddedQueue()
        async with serving(settings, access, tokenizer_address, queue, trust) as gateway:
            for worker in workers:
                worker.tell(gateway.worker_address)
            try:
                async with running(_fail_with_any(children)):
                    for child in children:
                        await unless_stopped(stop, asyncio.wrap_future(child.ready))
                    await unless_stopped(stop, gateway.become_ready(frozenset(folders)))
                    _log.info("Serving %s on %s", ", ".join(folders), gateway.address)
                    reporter.ready(gateway.address)
                    async with running(gateway.answer_for_workers(frozenset(folders))):
                        await stop.asked.wait()
                await gateway.drain(stop)
            finally:  # Before the gateway goes, or they would report having lost it.
                await asyncio.to_thread(stop_all, children)

    with supervising() as children:
        run_until_signalled(partial(run, children))


async def _fail_with_any(children: Sequence[Child]) -> None:
    endings = [asyncio.wrap_future(child.ended) for child in children]
    try:
        raise FatalError(await next(asyncio.as_completed(endings)))
    finally:
        for ending in endings:
            ending.cancel()
