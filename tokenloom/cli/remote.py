"""Reaching the gateway at --address: the flags for keys and TLS, and what to say of a failure."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from tokenloom.cli.options import FILE, group, option
from tokenloom.client.gateways import Gateways
from tokenloom.client.results import TokenloomError
from tokenloom.client.sync import Client
from tokenloom.runtime.errors import FatalError
from tokenloom.tls import Tls

access_flags = group(
    option("--api-key", metavar="KEY", help="For --address. Prefer its variable."),
    option("--tls", is_flag=True, help="Call --address over TLS."),
    option("--tls-ca", type=FILE, help="Who signed the gateway. Implies --tls."),
    option("--client-cert", type=FILE, help="For mutual TLS. Implies --tls."),
    option("--client-key", type=FILE, help="The certificate's key."),
)


def access(values: Mapping[str, Any]) -> dict[str, Any]:
    """A client's arguments."""
    files = values["tls_ca"], values["client_cert"], values["client_key"]
    tls = Tls(*files) if any(files) else values["tls"]
    return {"address": values["address"], "api_key": values["api_key"], "tls": tls}


def gateways(values: Mapping[str, Any]) -> Gateways:
    try:
        return Gateways(grpc, **access(values), retry_timeout=0)
    except ValueError as error:
        raise FatalError(str(error)) from error


@contextlib.contextmanager
def client(values: Mapping[str, Any]) -> Iterator[Client]:
    """One whose gateway has answered."""
    try:
        opened = Client(**access(values), model=values["model"] or "")
    except ValueError as error:
        raise FatalError(str(error)) from error
    with opened:
        try:
            opened.list_models(timeout=10)
        except TokenloomError as error:
            raise unanswered(values, error.code, error.message) from error
        yield opened


def unanswered(values: Mapping[str, Any], code: grpc.StatusCode, message: str) -> FatalError:
    if code is grpc.StatusCode.UNAUTHENTICATED:
        problem = "does not know this" if values["api_key"] else "needs an"
        return FatalError(f"the gateway {problem} --api-key")
    wrong_service = code is grpc.StatusCode.UNIMPLEMENTED
    reason = "it is another service" if wrong_service else message.split("; ")[-1]
    if "Socket closed" in reason and not access(values)["tls"]:
        reason += "; if it uses TLS, add --tls or --tls-ca"
    return FatalError(f"no gateway answers at {values['address']}: {reason}")
