"""How the roles of one deployment know each other: a shared secret, mutual TLS, or both."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from tokenloom.runtime.errors import FatalError
from tokenloom.tls import Tls

_HEADER = "tokenloom-secret"
_OPEN_TO_ALL = "/grpc.health.v1.Health/"


@dataclass(frozen=True)
class Trust:
    secret: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For every internal call. A digest, since a header cannot hold just any text."""
        if not self.secret:
            return ()
        secret = self.secret.strip().encode(errors="surrogateescape")
        return ((_HEADER, hashlib.sha256(secret).hexdigest()),)

    @property
    def interceptors(self) -> list[grpc.aio.ServerInterceptor]:
        return [_SecretCheck(digest) for _, digest in self.metadata]


ANYONE = Trust()


def checked_tls(tls: Tls) -> Tls:
    try:
        tls.channel_credentials()
    except ValueError as error:
        raise FatalError(str(error)) from error
    return tls


class _SecretCheck(grpc.aio.ServerInterceptor):
    def __init__(self, digest: str):
        self._digest = digest.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get(_HEADER, "")
        known = hmac.compare_digest(given.encode(), self._digest)
        if known or handler_call_details.method.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "--internal-secret is missing or differs")
