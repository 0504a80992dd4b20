"""The flags that every server has: how its peers know it, how it is probed and how it stops."""

from collections.abc import Mapping
from typing import Any

from tokenloom.cli.options import FILE, PORT, SECONDS, Number, group, option
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.trust import Trust, checked_tls
from tokenloom.tls import Tls
from tokenloom_gateway.settings import GatewaySettings

TLS_FILES = ("internal_tls_ca", "internal_tls_cert", "internal_tls_key")

health_port = option(
    "--health-port", type=PORT, help="A port for probes: gRPC health alone, never with TLS."
)
drain_timeout = option(
    "--drain-timeout",
    type=Number(0, 10**9),
    default=GatewaySettings.drain_timeout,
    help="Seconds that running work has to finish after SIGTERM, before it is handed over.",
)
step_timeout = option(
    "--step-timeout",
    type=SECONDS,
    show_default="5, or 4 times the slowest step so far",
    help="Seconds after which a model worker's step counts as hung.",
)
internal = group(
    option(
        "--internal-secret",
        metavar="TEXT",
        show_default="each gateway makes one up",
        help="Shared by all roles; internal ports refuse anyone without it. Prefer its variable.",
    ),
    option("--internal-tls-ca", type=FILE, help="Mutual TLS between roles: who signs them all."),
    option("--internal-tls-cert", type=FILE, help="This role's certificate."),
    option("--internal-tls-key", type=FILE, help="Its key."),
    option(
        "--internal-tls-name",
        metavar="NAME",
        show_default="the host that is dialled",
        help="The name that other roles' certificates must bear.",
    ),
)


def trust(values: Mapping[str, Any]) -> Trust:
    secret, name = values["internal_secret"], values["internal_tls_name"]
    if secret is not None and not secret.strip():
        raise FatalError("--internal-secret is blank")
    ca, cert, key = files = [values[flag] for flag in TLS_FILES]
    if not (any(files) or name):
        return Trust(secret)
    if not all(files):
        raise FatalError(
            "mutual TLS needs all of --internal-tls-ca, --internal-tls-cert and --internal-tls-key"
        )
    return Trust(secret, checked_tls(Tls(ca, cert, key, name)))
