"""How the roles of one deployment know each other: by a secret, mutual TLS, or a ticket."""

import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from tokenloom.runtime.errors import FatalError
from tokenloom.tls import Tls

_SECRET_HEADER = "tokenloom-secret"
_TICKET_HEADER = "tokenloom-ticket"
_OPEN_TO_ALL = "/grpc.health.v1.Health/"
_WRONG_SECRET = "--internal-secret is missing or differs"
_UNKNOWN_TICKET = (
    "it does not know this gateway; start it with the gateway's --redis-url and --redis-prefix, "
    "or give every role the same --internal-secret"
)

Check = Callable[[str], Awaitable[bool]]


@dataclass(frozen=True)
class Trust:
    secret: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    ticket: str | None = field(default=None, repr=False)  # A gateway's. See tickets.py.
    check_ticket: Check | None = None  # Set: a port admits only the tickets that pass it.

    @property
    def configured(self) -> bool:
        return bool(self.secret or self.tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For every internal call."""
        headers = {_SECRET_HEADER: self.secret and digest(self.secret), _TICKET_HEADER: self.ticket}
        return tuple((name, value) for name, value in headers.items() if value)

    @property
    def interceptors(self) -> list[grpc.aio.ServerInterceptor]:
        if self.secret:
            return [_Guard(_SECRET_HEADER, _equal_to(digest(self.secret)), _WRONG_SECRET)]
        if self.check_ticket:
            return [_Guard(_TICKET_HEADER, self.check_ticket, _UNKNOWN_TICKET)]
        return []


ANYONE = Trust()


def new_secret() -> str:
    return secrets.token_hex(16)


def digest(secret: str) -> str:
    """A secret travels as this, since a header cannot hold just any text."""
    return hashlib.sha256(secret.strip().encode(errors="surrogateescape")).hexdigest()


def checked_tls(tls: Tls) -> Tls:
    try:
        tls.channel_credentials()
    except ValueError as error:
        raise FatalError(str(error)) from error
    return tls


def _equal_to(expected: str) -> Check:
    async def check(given: str) -> bool:
        return hmac.compare_digest(given.encode(), expected.encode())

    return check


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, header: str, check: Check, refusal: str):
        self._header = header
        self._check = check
        self._refusal = refusal

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get(self._header)
        open_to_all = handler_call_details.method.startswith(_OPEN_TO_ALL)
        if open_to_all or (given and await self._check(given)):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._refusal)
