"""TLS files, checked when they are read: gRPC itself would only fail each handshake in silence."""

import ssl
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path

import grpc

File = str | PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files. A file that cannot be used raises ValueError."""

    ca: File | None = None  # Who must have signed the other side. For a client, None: public CAs.
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None  # What the server's certificate says, if not the host dialled.

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise ValueError("a TLS certificate and its key must be given together")

    def server_credentials(self) -> grpc.ServerCredentials:
        ca, key, cert = self._read()
        assert key
        assert cert
        return grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=bool(ca))

    def server_context(self) -> ssl.SSLContext:
        """The same terms as `server_credentials`, for a server that is not gRPC's."""
        assert self.cert
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.cert, self.key, password="")
        if self.ca:
            context.load_verify_locations(self.ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self._read())

    @property
    def channel_options(self) -> tuple[tuple[str, str], ...]:
        return (("grpc.ssl_target_name_override", self.server_name),) if self.server_name else ()

    def _read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        ca, key, cert = map(_contents, (self.ca, self.key, self.cert))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for path in filter(None, (self.ca, self.cert)):
            try:
                context.load_verify_locations(path)
            except ssl.SSLError:
                raise ValueError(f"{fspath(path)} holds no PEM certificate") from None
        if self.cert and self.key:
            try:
                context.load_cert_chain(self.cert, self.key, password="")
            except ssl.SSLError:
                raise ValueError(
                    f"{fspath(self.key)} is not the unencrypted PEM key of {fspath(self.cert)}"
                ) from None
        return ca, key, cert


def _contents(path: File | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
