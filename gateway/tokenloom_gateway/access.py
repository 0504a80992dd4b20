"""What guards the public port, read before anything slow starts so that a mistake shows at once."""

from dataclasses import dataclass

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.trust import checked_tls
from tokenloom.tls import Tls
from tokenloom_gateway.callers import Callers
from tokenloom_gateway.settings import GatewaySettings


@dataclass(frozen=True)
class Access:
    callers: Callers
    tls: Tls | None

    @classmethod
    def read(cls, settings: GatewaySettings) -> "Access":
        """Raises FatalError."""
        tls = None
        if settings.tls_cert and settings.tls_key:
            tls = checked_tls(Tls(settings.tls_client_ca, settings.tls_cert, settings.tls_key))
        elif settings.tls_cert or settings.tls_key or settings.tls_client_ca:
            raise FatalError("TLS needs both --tls-cert and --tls-key")
        return cls(Callers(settings.api_keys, settings.key_concurrency), tls)
