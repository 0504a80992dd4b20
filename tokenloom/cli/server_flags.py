"""The flags of the servers: a gateway's settings, trust between roles, probes and telemetry."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import click

from tokenloom.cli import options, reporting
from tokenloom.cli.options import FILE, PORT, POSITIVE, SECONDS, Number, group, option
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.telemetry import tracing
from tokenloom.runtime.trust import Trust, checked_tls
from tokenloom.tls import Tls
from tokenloom_gateway.settings import GatewaySettings

TLS_FILES = ("internal_tls_ca", "internal_tls_cert", "internal_tls_key")
_log = logging.getLogger(__name__)
_setting = partial(options.setting, GatewaySettings)

health_port = option(
    "--health-port", type=PORT, help="A port for probes: gRPC health alone, never with TLS."
)
drain_timeout = _setting(
    "--drain-timeout",
    "Seconds that running work has to finish after SIGTERM, before it is handed over.",
    type=Number(0, 10**9),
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


def _check_origins(context: click.Context, parameter: click.Parameter, given: Any) -> Any:
    """As a browser writes them."""
    origins = tuple(each.lower().removesuffix("/") for each in given)
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+", origin):
            raise click.BadParameter(f"{origin!r} must look like https://HOST or http://HOST:PORT")
    return origins


gateway = group(
    options.host,
    _setting("--port", "The public port.", type=PORT),
    option("--http-port", type=PORT, help="Also serve OpenAI's and Anthropic's APIs on this port."),
    option(
        *("--cors-origin", "cors_origins"),
        metavar="ORIGIN",
        multiple=True,
        callback=_check_origins,
        help="Let web pages of this origin call --http-port; * is any. Repeatable.",
    ),
    _setting(
        "--worker-port",
        "The port that model workers connect to.",
        type=PORT,
        show_default="a free one",
    ),
    health_port,
    option(
        "--advertise-address",
        metavar="HOST[:PORT]",
        show_default="this host",
        help="Where model workers reach this gateway.",
    ),
    _setting(
        "--gateway-processes",
        "How many processes share the public ports. Each can use a core, and has a worker port.",
        type=click.IntRange(1, 64),
    ),
    _setting(
        "--prefix-routing/--no-prefix-routing",
        "Send a request to the worker that has its start cached, unless that one is too busy.",
    ),
    _setting("--max-backlog", "How many rows may wait for a worker.", type=POSITIVE),
    _setting(
        "--queue-timeout",
        "Seconds that a request waits for a missing worker, tokenizer worker or Redis.",
        type=SECONDS,
    ),
    _setting(
        "--worker-timeout",
        "Seconds of silence after which a model worker counts as gone.",
        type=Number(2, 10**9),
    ),
    _setting(
        "--write-timeout",
        "Seconds after which a caller that reads nothing is cancelled.",
        type=SECONDS,
    ),
    option(
        "--max-connection-age",
        type=Number(1, 2_000_000),
        show_default="never",
        help="Seconds after which a caller is asked to reconnect. Its open calls go on.",
    ),
    drain_timeout,
    option("--tls-cert", type=FILE, help="Serve the public port with TLS: its certificate chain."),
    option("--tls-key", type=FILE, help="The certificate's key."),
    option("--tls-client-ca", type=FILE, help="Mutual TLS: who must have signed each caller."),
    option(
        "--api-keys",
        type=FILE,
        help="Require an API key. Each line is a key, or a key and its concurrency limit.",
    ),
    _setting(
        "--key-concurrency",
        "How many sequences a key with no limit of its own may have open.",
        type=POSITIVE,
    ),
    _setting(
        "--max-audio-hours",
        "The longest audio file to accept.",
        type=Number(0, 10**6, min_open=True),
    ),
    _setting("--spool-mib", "Disk for all the audio that is being transcribed.", type=POSITIVE),
    option(
        "--spool-dir",
        type=options.Folder(exists=True),
        show_default="the temporary folder",
        help="Where that audio is kept.",
    ),
)


def _check_url(context: click.Context, parameter: click.Parameter, url: str | None) -> str | None:
    try:
        parts = urlsplit(url or "")
        if not url or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            return url
    except ValueError:
        pass
    raise click.BadParameter("it must look like http://HOST:4317 or https://HOST:4317")


telemetry = group(
    option("--metrics-port", type=PORT, help="Serve Prometheus metrics on this port."),
    option(
        "--otlp-endpoint",
        metavar="URL",
        callback=_check_url,
        help="Send traces to this OpenTelemetry collector, over gRPC: http://HOST:4317.",
    ),
    option(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        help="JSON also has a line for each request.",
    ),
    options.logs(),
)


def start_telemetry(role: str, values: Mapping[str, Any], process: int = 0) -> reporting.Reporter:
    """Starts reporting, and whatever else the flags ask for. Raises FatalError.

    `process` is its number among a gateway's.
    """
    reporter = options.start_reporting(values, own_log=process > 0)
    if values["metrics_port"] is not None:
        from tokenloom.runtime.telemetry.prometheus import Exporter

        several = process or values.get("gateway_processes", 1) > 1
        exporter = Exporter(role, reporter.child_metrics, process if several else None)
        address = exporter.listen(values["host"], values["metrics_port"])
        reporter.metrics_at(address)
        if not values["supervised"]:
            _log.info("Metrics on http://%s/metrics", address)
    if values["otlp_endpoint"]:
        from tokenloom.runtime.telemetry.otlp import Tracer

        tracer = Tracer(role, values["otlp_endpoint"])
        tracing.export_with(tracer.start)
        click.get_current_context().call_on_close(tracer.close)
    return reporter


def telemetry_for_children(values: Mapping[str, Any]) -> dict[str, object]:
    """Each child's metrics are on a loopback port of its own, and are served with the parent's."""
    port = None if values["metrics_port"] is None else 0
    return {"metrics_port": port, "otlp_endpoint": values["otlp_endpoint"]}
