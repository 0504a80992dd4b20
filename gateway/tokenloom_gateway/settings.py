"""A gateway's settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    port: int = 50051
    worker_port: int = 0  # 0: a free one.
    advertise_address: str | None = None  # None: this host and the worker port.
    max_backlog: int = 4096
    queue_timeout: float = 60.0
    worker_timeout: float = 60.0
