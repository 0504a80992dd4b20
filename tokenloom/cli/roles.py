"""The commands that run one role each."""

import asyncio
import gc
import logging
import signal
import sys
from functools import partial
from typing import Any

import click

from tokenloom.cli import gateway_processes, options, server_flags, worker_flags
from tokenloom.cli.children import HEARTBEAT_SECONDS, report_ready, told_by_parent
from tokenloom.cli.fetching import fetch_adapters, fetch_draft, fetch_model
from tokenloom.cli.gateway_processes import Roles, Setup
from tokenloom.cli.options import option
from tokenloom.cli.servers import redis_queue, run_until_signalled, unless_stopped, wait_for_redis
from tokenloom.runtime import hub, rpc
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource
from tokenloom.runtime.queue import Consumer
from tokenloom.runtime.resources import tune_garbage_collector
from tokenloom.runtime.stopping import Stop
from tokenloom.runtime.tasks import running
from tokenloom.runtime.tickets import Tickets
from tokenloom.runtime.trust import Trust
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_model.serving.settings import ServingSettings

_REDIS_HELP = "The Redis that carries batches, such as redis://127.0.0.1:6379."
_log = logging.getLogger(__name__)


@click.command()
@option(
    "--tokenizer",
    metavar="HOST:PORT",
    required=True,
    help="The tokenizer workers, separated by commas.",
)
@option("--redis-url", metavar="URL", required=True, help=_REDIS_HELP)
@options.redis_prefix
@server_flags.gateway
@server_flags.internal
@server_flags.telemetry
def gateway(tokenizer: str, redis_url: str, **flags: Any) -> None:
    """Run one gateway."""
    from tokenloom_gateway.admission.callers import Access

    reporter = server_flags.start_telemetry("gateway", flags)
    settings = options.settings_from(GatewaySettings, flags)
    access, trust = Access.read(settings), server_flags.trust(flags)
    rpc.check_port(settings.host, settings.port)
    wait_for_redis(redis_url)

    async def run(stop: Stop) -> None:
        setup = Setup(settings, access, trust, flags | {"redis_url": redis_url}, Roles(tokenizer))
        async with gateway_processes.serving(setup) as server:
            await unless_stopped(stop, server.become_ready())
            _log.info("Gateway ready on %s", server.first.address)
            reporter.ready(server.first.address)
            await stop.asked.wait()
            await server.drain(stop)

    run_until_signalled(run)


@click.command()
@options.models
@option(
    *("--previous-model", "previous_models"),
    type=options.Models(),
    multiple=True,
    help="A --model that is being replaced, for as long as workers still run it. Repeatable.",
)
@option(
    "--adapter-of",
    type=options.Models(),
    metavar="NAME=MODEL",
    multiple=True,
    help="An adapter of a --model, so that its requests wait while no worker is up. Repeatable.",
)
@worker_flags.chat_template
@options.host
@option("--port", type=options.PORT, default=50052, help="The port to listen on.")
@option(
    "--redis-url",
    metavar="URL",
    show_default="admit only this user's gateways on this host",
    help="Admit the gateways that use this Redis. Not used with an internal secret or TLS.",
)
@options.redis_prefix
@server_flags.health_port
@server_flags.internal
@server_flags.telemetry
def tokenizer(models: tuple[ModelSource, ...], host: str, port: int, **flags: Any) -> None:
    """Run one tokenizer worker."""
    from tokenloom_tokenizer.encoder import Encoder
    from tokenloom_tokenizer.service import serving

    reporter = server_flags.start_telemetry("tokenizer", flags | {"host": host})
    trust = server_flags.trust(flags)
    rpc.check_port(host, port)
    redis_url = None if trust.configured else flags["redis_url"]
    if redis_url:
        wait_for_redis(redis_url)

    def load(model: ModelSource) -> Encoder:
        folder = hub.fetch(model, weights=False, progress=reporter.progress)
        return Encoder(folder, flags["chat_template"])

    encoders, previous = {model.name: load(model) for model in models}, {}
    adapters = {each.name: each.location for each in flags["adapter_of"]}
    if stray := [name for name, model in adapters.items() if model not in encoders]:
        raise FatalError(
            f"--adapter-of {stray[0]} needs =MODEL, with one of: {', '.join(encoders)}"
        )
    for model in flags["previous_models"]:
        try:
            previous[model.name] = load(model)
        except FatalError as error:  # It may have been deleted since its last worker left.
            _log.warning("Going on without the previous %s: %s", model.name, error)

    async def keep_beating(address: str) -> None:
        identity = ",".join(encoder.card.tokenizer_hash for encoder in encoders.values())
        while True:  # On the threads that encode, so that it stops if they are all stuck.
            await asyncio.to_thread(report_ready, address, identity)
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def run(stop: Stop) -> None:
        queue = redis_queue(redis_url, flags["redis_prefix"]) if redis_url else None
        tickets = Tickets(queue.ticket_digests if queue else None)
        guard = trust if trust.configured else Trust(check_ticket=tickets.check)
        async with serving(
            encoders, host, port, guard, flags["health_port"], previous, adapters
        ) as address:
            _log.info("Tokenizer worker ready on %s", address)
            async with running(keep_beating(address)):
                await stop.asked.wait()

    run_until_signalled(run)


@click.command()
@option("--model", type=options.Models(), default=options.DEFAULT_MODEL, help=options.MODEL_HELP)
@options.adapters
@option("--redis-url", metavar="URL", help=f"{_REDIS_HELP}  [required]")
@click.option("--embedded-queue", is_flag=True, hidden=True)  # `serve` then tells its address.
@options.redis_prefix
@worker_flags.flags
@options.host
@server_flags.health_port
@server_flags.drain_timeout
@server_flags.step_timeout
@server_flags.internal
@server_flags.telemetry
def worker(model: ModelSource, redis_url: str, embedded_queue: bool, **flags: Any) -> None:
    """Run one model worker."""
    from tokenloom.runtime.queue.embedded import EmbeddedQueueClient

    if not (redis_url or embedded_queue):
        raise click.UsageError("Missing option '--redis-url'.")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))  # Nothing to drain yet.
    reporter = server_flags.start_telemetry("worker", flags)
    serving = options.settings_from(ServingSettings, flags | {"trust": server_flags.trust(flags)})
    if serving.health_port is not None:
        rpc.check_port(serving.host, serving.health_port)
    if redis_url and not flags["supervised"]:  # `serve` has checked, and rides out what follows.
        wait_for_redis(redis_url)
    settings = worker_flags.settings_from(flags)
    folder = fetch_model(model, settings)
    settings = fetch_draft(settings, [folder])
    adapters = fetch_adapters(flags["adapters"], {model.name: folder})[model.name]
    reporter.progress(f"Loading {model.name}", 0, 1)

    gc.disable()  # The many objects that importing torch makes all stay, so collecting is in vain.
    from tokenloom_model.head_start import claim_memory

    claim_memory(folder, settings)
    from tokenloom_model.serving.worker import run_worker
    from tokenloom_model.startup import load

    tune_garbage_collector()
    loaded = load(model.name, folder, settings, reporter.progress, adapters)
    _log.info("Model worker ready for %s", model.name)
    heartbeat = partial(report_ready, identity=loaded.fingerprint)
    heartbeat()
    # `serve` answers only if the fingerprint is the one that it began with.
    addresses = told_by_parent() if flags["supervised"] else ""

    def open_queues() -> list[Consumer]:
        if redis_url:
            return [redis_queue(redis_url, flags["redis_prefix"])]
        return [EmbeddedQueueClient(address, serving.trust) for address in addresses.split(",")]

    run_worker(loaded, open_queues, serving, heartbeat)
