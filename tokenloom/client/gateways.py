"""The gateways that a client may call: it stays with one until that fails."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import grpc

from tokenloom.client.requests import CHANNEL_OPTIONS, DEFAULT_ADDRESS
from tokenloom.tls import Tls

RETRY_SECONDS = 15.0
_CONNECTS_IN_BACKGROUND = tuple(map(int, grpc.__version__.split(".")[:2])) >= (1, 74)


class Gateways:
    def __init__(
        self,
        library: Any,
        address: str | Sequence[str],
        api_key: str | None,
        tls: Tls | bool,
        retry_timeout: float,
    ):
        """`library` is `grpc` or `grpc.aio`."""
        listed = address.split(",") if isinstance(address, str) else address
        # In gRPC's own forms, such as "ipv4:a:1,b:1", the commas are gRPC's to read.
        if isinstance(address, str) and address.startswith(("ipv4:", "ipv6:", "unix:")):
            listed = [address]
        targets = [each.strip() for each in listed if each.strip()]
        if not targets:
            raise ValueError("address is empty")
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("an API key can hold only printable ASCII")
        if tls := Tls() if tls is True else tls:
            credentials, options = tls.channel_credentials(), CHANNEL_OPTIONS + tls.channel_options
            self.channels = [library.secure_channel(each, credentials, options) for each in targets]
        else:
            self.channels = [library.insecure_channel(each, CHANNEL_OPTIONS) for each in targets]
        self.metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self.retry_timeout = retry_timeout
        self.current = 0
        self.closed = False
        self.reached = False  # Whether any of them has ever answered.
        channels = self.channels  # Not through `self`: a cycle would keep dropped channels open.
        self.stub = functools.cache(lambda kind, index: kind(channels[index]))
        self._health_checks: dict[int, object] = {}  # Kept, since dropping a call cancels it.

    def keep_connecting(self, index: int) -> None:
        """Leaves a health check waiting on a channel that cannot connect by itself.

        Before grpcio 1.74, a blocking channel on which no call waits reads its socket only every
        five seconds, so its handshakes time out. A call that fails at once does not wait.
        """
        channel = self.channels[index]
        if _CONNECTS_IN_BACKGROUND or not isinstance(channel, grpc.Channel):
            return
        with contextlib.suppress(ValueError):  # The channel is closed.
            check: Any = channel.unary_unary("/grpc.health.v1.Health/Check", None, None)
            waiting = check.future(b"", wait_for_ready=True, timeout=RETRY_SECONDS)
            self._health_checks[index] = waiting

    def close(self) -> list[Any]:
        """Returns what each channel's `close` does, which for asyncio must be awaited."""
        self.closed = True
        return [channel.close() for channel in self.channels]


class BaseClient:
    """The constructor of both clients."""

    _library: Any  # `grpc` or `grpc.aio`.

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        model: str = "",
        api_key: str | None = None,
        tls: Tls | bool = False,
        retry_timeout: float = RETRY_SECONDS,
    ):
        self._model = model
        self._gateways = Gateways(self._library, address, api_key, tls, retry_timeout)
