"""How a command reaches a gateway: at --address, or by starting the service for the run."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import click
from click.core import ParameterSource

from tokenloom.cli import options, remote, worker_flags
from tokenloom.cli.own_service import own_service
from tokenloom.client.sync import Client
from tokenloom_model.settings import WorkerSettings

_service_flags = options.group(
    options.option(
        "--address",
        metavar="HOST:PORT",
        show_default="start the service for this run",
        help="The gateway to call, or several separated by commas, to fail over between.",
    ),
    remote.access_flags,
    options.option("--timeout", type=options.SECONDS, help="Seconds to allow for the answers."),
    options.option(
        "--redis-url",
        metavar="URL",
        show_default="the embedded queue",
        help="Without --address: pass batches through this Redis.",
    ),
    worker_flags.flags,
    options.logs("warning"),
)


def flags_with(default_model: str) -> Callable[[options.Command], options.Command]:
    model = options.option(
        "--model",
        metavar="MODEL",
        show_default=f"{default_model}, or the gateway's only model of its kind",
        help="A hub id or a folder; with --address, a model that the gateway serves.",
    )
    return options.group(model, _service_flags)


flags = flags_with(options.DEFAULT_MODEL)


def connect(values: Mapping[str, Any]) -> contextlib.AbstractContextManager[Client]:
    options.start_reporting(values)
    return _remote(values) if values["address"] else _embedded(values)


def _remote(values: Mapping[str, Any]) -> contextlib.AbstractContextManager[Client]:
    context = click.get_current_context()
    for name in ("redis_url", *(field.name for field in dataclasses.fields(WorkerSettings))):
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} sets up a local service, so it excludes --address.")
    return remote.client(values)


def _embedded(values: Mapping[str, Any]) -> contextlib.AbstractContextManager[Client]:
    settings = dataclasses.asdict(worker_flags.settings_from(values))
    settings |= {"model": values["model"], "log_level": values["log_level"]}
    return own_service(settings, values["redis_url"])
