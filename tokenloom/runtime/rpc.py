"""gRPC servers and internal channels, set up the same way in every role."""

import enum
import socket
from collections.abc import Sequence

import grpc

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.trust import ANYONE, Trust

MAX_MESSAGE_BYTES = 64 << 20

_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # Without it, the line above has no effect.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # By default gRPC cancels calls at random once a burst has 1,000 waiting to be accepted.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    ("grpc.server_max_unrequested_time_in_server", 600),  # Or once they have waited 30 s.
)
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # By default a name is looked up at most every 30 s, even when all its addresses have gone.
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel does not inherit an old one's back-off.
    ("grpc.keepalive_time_ms", 6_000),
    ("grpc.keepalive_timeout_ms", 6_000),
    ("grpc.http2.ping_timeout_ms", 6_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Sharing(enum.Enum):
    """Of a port, among processes. Unless it `JOINS` them, a server refuses one that is in use."""

    NONE = enum.auto()
    OPENS = enum.auto()
    JOINS = enum.auto()


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def internal_channel(address: str, trust: Trust) -> grpc.aio.Channel:
    """Calls on it must carry `trust.metadata`."""
    if trust.tls:
        options = (*_CHANNEL_OPTIONS, *trust.tls.channel_options)
        return grpc.aio.secure_channel(address, trust.tls.channel_credentials(), options)
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)


def check_port(host: str, port: int) -> None:
    """Raises FatalError with the system's reason, which gRPC's own error leaves out."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise FatalError(f"cannot listen on {join_address(host, port)}: {reason}") from error


def recycling(seconds: float | None) -> list[tuple[str, int]]:
    """Server options that have peers reconnect that often, and so find new replicas."""
    return [("grpc.max_connection_age_ms", round(seconds * 1000))] if seconds else []


def listen(
    host: str,
    port: int,
    trust: Trust = ANYONE,
    options: Sequence[tuple[str, int]] = (),
    sharing: Sharing = Sharing.NONE,
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port. Port 0 takes a free one."""
    if sharing is not Sharing.JOINS:
        check_port(host, port)
    options = [*_SERVER_OPTIONS, *options, ("grpc.so_reuseport", int(sharing is not Sharing.NONE))]
    server = grpc.aio.server(options=options, interceptors=trust.interceptors)
    address = join_address(host, port)
    try:
        if trust.tls:
            return server, server.add_secure_port(address, trust.tls.server_credentials())
        return server, server.add_insecure_port(address)
    except RuntimeError as error:
        raise FatalError(f"cannot listen on {address}") from error
