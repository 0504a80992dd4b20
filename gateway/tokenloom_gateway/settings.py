"""A gateway's settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.runtime.errors import FatalError


@dataclass(frozen=True)
class GatewaySettings:
    host: str = "127.0.0.1"
    port: int = 50051
    worker_port: int = 0  # 0: a free one.
    http_port: int | None = None
    cors_origins: tuple[str, ...] = ()
    health_port: int | None = None
    advertise_address: str | None = None  # None: this host and the worker port.
    gateway_processes: int = 1
    prefix_routing: bool = True
    max_backlog: int = 4096
    queue_timeout: float = 60.0
    worker_timeout: float = 5.0
    write_timeout: float = 30.0
    max_connection_age: float | None = None
    drain_timeout: float = 25.0
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    api_keys: Path | None = None
    key_concurrency: int = 512
    max_audio_hours: float = 10.0
    spool_mib: int = 8192
    spool_dir: Path | None = None  # None: the system's temporary folder.

    def __post_init__(self) -> None:
        if self.cors_origins and self.http_port is None:
            raise FatalError("--cors-origin applies to --http-port, so give that too")
        if self.gateway_processes > 1 and self.advertises_port and not self.worker_port:
            raise FatalError(
                "with --gateway-processes, a port in --advertise-address needs --worker-port too"
            )
        if max(self.worker_port, self._advertised_port) + self.gateway_processes > 65536:
            raise FatalError("each of --gateway-processes needs a worker port, and they pass 65535")

    @property
    def advertises_port(self) -> bool:
        address = self.advertise_address or ""
        return address.count(":") == 1 or "]:" in address

    def of_process(self, number: int, port: int, http_port: int | None) -> "GatewaySettings":
        """For a further process, given the first's public ports. Worker ports count up."""
        address, worker_port = self.advertise_address, self.worker_port
        if address and self._advertised_port:
            address = f"{address.rpartition(':')[0]}:{self._advertised_port + number}"
        return replace(
            self,
            port=port,
            http_port=http_port,
            health_port=None,
            worker_port=worker_port and worker_port + number,
            advertise_address=address,
        )

    @property
    def _advertised_port(self) -> int:
        port = (self.advertise_address or "").rpartition(":")[2]
        return int(port) if self.advertises_port and port.isdecimal() else 0
