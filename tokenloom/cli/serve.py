"""`tokenloom serve`: a gateway in this process, and the other roles as its supervised children."""

import asyncio
import dataclasses
import importlib
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from tokenloom.cli import children, gateway_processes, options, server_flags, worker_flags
from tokenloom.cli.children import Child, Supervisor, as_flags
from tokenloom.cli.fetching import fetch_adapters, fetch_draft, fetch_model
from tokenloom.cli.gateway_processes import Gateways, Roles, Setup
from tokenloom.cli.servers import run_until_signalled, unless_stopped, wait_for_redis
from tokenloom.runtime import rpc
from tokenloom.runtime.hub import ModelSource
from tokenloom.runtime.stopping import Stop
from tokenloom.runtime.tasks import running
from tokenloom.runtime.trust import new_secret
from tokenloom_gateway.settings import GatewaySettings

# Loading a model again costs more than waiting a little longer for a worker that was only held up.
_TIMES_WORKER_TIMEOUT = 3
_log = logging.getLogger(__name__)


@click.command()
@options.models
@options.adapters
@options.option(
    "--redis-url",
    metavar="URL",
    show_default="the embedded queue",
    help="Pass batches through this Redis, so that other gateways and workers can join.",
)
@options.redis_prefix
@server_flags.gateway
@worker_flags.flags
@server_flags.step_timeout
@server_flags.internal
@server_flags.telemetry
def serve(models: tuple[ModelSource, ...], redis_url: str | None, **flags: Any) -> None:
    """Run the whole service: a gateway, a tokenizer worker and a worker for each model."""
    from tokenloom_gateway.admission.callers import Access

    server_flags.start_telemetry("gateway", flags)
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
    adapters = fetch_adapters(flags["adapters"], folders)
    arguments = {name: f"{name}={folder.absolute()}" for name, folder in folders.items()}
    shared = {n: flags[n] for n in ("log_level", "internal_tls_name", *server_flags.TLS_FILES)}
    shared |= server_flags.telemetry_for_children(flags)
    # Not as flags, which would show a secret or a password to every user of the host.
    secret = {"TOKENLOOM_INTERNAL_SECRET": trust.secret} if trust.secret else {}
    environment = secret | ({"TOKENLOOM_REDIS_URL": redis_url} if redis_url else {})

    def start_worker(name: str) -> Child:
        values = dataclasses.asdict(worker_settings) | shared | {"model": arguments[name]}
        values["adapter"] = [f"{each}={folder}" for each, folder in adapters[name].items()]
        values["memory_fraction"] = worker_settings.memory_fraction / len(models)
        values |= {flag: flags[flag] for flag in ("redis_prefix", "step_timeout")}
        values["embedded_queue"] = None if redis_url else True
        values["drain_timeout"] = 0  # It is stopped once this gateway has drained.
        return Child(f"the worker for {name}", ["worker", *as_flags(values)], environment)

    def start_tokenizer() -> Child:
        values = {"model": list(arguments.values()), "port": 0} | shared
        values["adapter_of"] = [f"{a}={model}" for model, own in adapters.items() for a in own]
        values["chat_template"] = worker_settings.chat_template
        return Child("the tokenizer worker", ["tokenizer", *as_flags(values)], secret)

    async def run(processes: list[Child], stop: Stop) -> None:
        # Workers take the longest to start, so all else is done meanwhile.
        workers = {name: Supervisor(partial(start_worker, name), processes) for name in folders}
        tokenizer = Supervisor(start_tokenizer, processes)
        importlib.import_module("tokenloom_gateway.app")
        tokenizer_address = await unless_stopped(stop, asyncio.wrap_future(tokenizer.child.ready))
        roles = Roles(tokenizer_address, list(folders))
        setup = Setup(settings, access, trust, flags | {"redis_url": redis_url}, roles)
        silence = _TIMES_WORKER_TIMEOUT * settings.worker_timeout
        async with gateway_processes.serving(setup) as gateway:
            try:
                async with running(
                    _keep_tokenizer(tokenizer, gateway, silence),
                    *(_keep_worker(name, each, gateway, silence) for name, each in workers.items()),
                ):
                    await _serve(gateway, processes, stop)
            finally:  # Before the gateway goes, or they would report having lost it.
                await asyncio.to_thread(children.stop_all, processes)

    with children.supervising() as processes:
        run_until_signalled(partial(run, processes))


async def _serve(gateway: Gateways, processes: Sequence[Child], stop: Stop) -> None:
    first, names, address = list(processes), gateway.roles.models, gateway.first.address
    for child in first:
        await unless_stopped(stop, asyncio.wrap_future(child.ready))
    await unless_stopped(stop, gateway.become_ready())
    _log.info("Serving %s on %s", ", ".join(names), address)
    identity = ",".join(child.identity for child in first)
    async with running(children.keep_reporting_ready(address, identity)):
        async with running(gateway.first.answer_for_children(frozenset(names))):
            await stop.asked.wait()
        await gateway.drain(stop)


async def _keep_tokenizer(tokenizer: Supervisor, gateway: Gateways, silence: float) -> None:
    async def on_ready(child: Child) -> None:
        await gateway.tokenizer_ready(child.ready.result(), notice_seconds=2 * silence)

    await tokenizer.keep_running(silence, on_ready, gateway.tokenizer_lost)


async def _keep_worker(model: str, worker: Supervisor, gateway: Gateways, silence: float) -> None:
    async def on_ready(child: Child) -> None:
        gateway.supervise(model, child.identity)
        child.tell(await gateway.worker_addresses())

    await worker.keep_running(
        silence, on_ready, at_work=lambda: not gateway.first.dispatcher.awaits_restart(model)
    )
