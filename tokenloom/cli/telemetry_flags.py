"""The flags that turn on a server's metrics, traces and JSON logs."""

import logging
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import click

from tokenloom.cli import options, reporting
from tokenloom.cli.options import PORT, group, option
from tokenloom.runtime.telemetry import tracing

_log = logging.getLogger(__name__)


def _check_url(context: click.Context, parameter: click.Parameter, url: str | None) -> str | None:
    try:
        parts = urlsplit(url or "")
        if not url or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            return url
    except ValueError:
        pass
    raise click.BadParameter("it must look like http://HOST:4317 or https://HOST:4317")


flags = group(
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


def start(role: str, values: Mapping[str, Any]) -> reporting.Reporter:
    """Starts reporting, and whatever else the flags ask for. Raises FatalError."""
    reporter = options.start_reporting(values)
    if values["metrics_port"] is not None:
        from tokenloom.runtime.telemetry.prometheus import Exporter

        address = Exporter(role, reporter.child_metrics).listen(
            values["host"], values["metrics_port"]
        )
        reporter.metrics_at(address)
        if not values["supervised"]:
            _log.info("Metrics on http://%s/metrics", address)
    if values["otlp_endpoint"]:
        from tokenloom.runtime.telemetry.otlp import Tracer

        tracer = Tracer(role, values["otlp_endpoint"])
        tracing.export_with(tracer.start)
        click.get_current_context().call_on_close(tracer.close)
    return reporter


def for_children(values: Mapping[str, Any]) -> dict[str, object]:
    """Each child's metrics are on a loopback port of its own, and are served with the parent's."""
    port = None if values["metrics_port"] is None else 0
    return {"metrics_port": port, "otlp_endpoint": values["otlp_endpoint"]}
