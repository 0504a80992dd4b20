"""How a command reaches a gateway: at --address, or by starting the service for the run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import click
import grpc

from tokenloom.cli import options, worker_flags
from tokenloom.cli.options import FILE, group, option
from tokenloom.cli.own_service import own_service
from tokenloom.client.results import TokenloomError
from tokenloom.client.sync import Client
from tokenloom.runtime.errors import FatalError
from tokenloom.tls import Tls
from tokenloom_model.settings import WorkerSettings

T = TypeVar("T")
access_flags = group(
    option("--api-key", metavar="KEY", help="For --address. Prefer its variable."),
    option("--tls", is_flag=True, help="Call --address over TLS."),
    option("--tls-ca", type=FILE, help="Who signed the gateway. Implies --tls."),
    option("--client-cert", type=FILE, help="For mutual TLS. Implies --tls."),
    option("--client-key", type=FILE, help="The certificate's key."),
)
_service_flags = group(
    option(
        "--address",
        metavar="HOST:PORT",
        show_default="start the service for this run",
        help="The gateway to call, or several separated by commas, to fail over between.",
    ),
    access_flags,
    option("--timeout", type=options.SECONDS, help="Seconds to allow for the answers."),
    option(
        "--redis-url",
        metavar="URL",
        show_default="the embedded queue",
        help="Without --address: pass batches through this Redis.",
    ),
    worker_flags.flags,
    options.logs("warning"),
)


def access(values: Mapping[str, Any]) -> dict[str, Any]:
    """A client's arguments."""
    files = values["tls_ca"], values["client_cert"], values["client_key"]
    tls = Tls(*files) if any(files) else values["tls"]
    return {"address": values["address"], "api_key": values["api_key"], "tls": tls}


def opened(kind: Callable[..., T], values: Mapping[str, Any], **more: Any) -> T:
    """`kind` takes a client's arguments."""
    try:
        return kind(**access(values), **more)
    except ValueError as error:
        raise FatalError(str(error)) from error


@contextlib.contextmanager
def client(values: Mapping[str, Any]) -> Iterator[Client]:
    """One whose gateway has answered."""
    with opened(Client, values, model=values["model"] or "") as client:
        try:
            client.list_models(timeout=10)
        except TokenloomError as error:
            raise unanswered(values, error.code, error.message) from error
        yield client


def unanswered(values: Mapping[str, Any], code: grpc.StatusCode, message: str) -> FatalError:
    if code is grpc.StatusCode.UNAUTHENTICATED:
        problem = "does not know this" if values["api_key"] else "needs an"
        return FatalError(f"the gateway {problem} --api-key")
    wrong_service = code is grpc.StatusCode.UNIMPLEMENTED
    reason = "it is another service" if wrong_service else message.split("; ")[-1]
    if "Socket closed" in reason and not access(values)["tls"]:
        reason += "; if it uses TLS, add --tls or --tls-ca"
    elif "Socket closed" in reason and not values["client_cert"]:
        reason += "; if it checks its callers' certificates, add --client-cert and --client-key"
    return FatalError(f"no gateway answers at {values['address']}: {reason}")


def flags_with(default_model: str) -> Callable[[options.Command], options.Command]:
    model = option(
        "--model",
        metavar="MODEL",
        show_default=f"{default_model}, or the gateway's only model of its kind",
        help="A hub id, a folder or a GGUF file; with --address, a model that the gateway serves.",
    )
    return group(model, _service_flags)


flags = flags_with(options.DEFAULT_MODEL)


def connect(values: Mapping[str, Any]) -> contextlib.AbstractContextManager[Client]:
    options.start_reporting(values)
    if not values["address"]:
        settings = dataclasses.asdict(worker_flags.settings_from(values))
        settings |= {"model": values["model"], "log_level": values["log_level"]}
        return own_service(settings, values["redis_url"])
    for name in ("redis_url", *(field.name for field in dataclasses.fields(WorkerSettings))):
        if options.on_command_line(name):
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} sets up a local service, so it excludes --address.")
    return client(values)
