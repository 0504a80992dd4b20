"""Serves the declared metrics over HTTP, in Prometheus's formats."""

import logging
import urllib.request
from collections.abc import Iterator, Sequence
from itertools import accumulate

import prometheus_client
from prometheus_client import core, parser

from tokenloom.runtime import rpc
from tokenloom.runtime.telemetry import metrics

_CHILD_SECONDS = 2.0
_PROCESS = "process"
_log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, role: str, children: Sequence[str] = (), process: int | None = None):
        """`children` are addresses whose metrics are served with these. The list may grow.

        `process` is set where the role has several, and labels this one's series.
        """
        self._process = process
        self._resources = prometheus_client.ProcessCollector(registry=None)
        self._role = role
        self._children = children

    def listen(self, host: str, port: int) -> str:
        """Returns the address. Raises FatalError."""
        rpc.check_port(host, port)
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        server, _ = prometheus_client.start_http_server(port, host, registry)
        return rpc.join_address(host, server.server_port)

    def collect(self) -> Iterator[core.Metric]:
        families: dict[str, core.Metric] = {}
        own = [*self._resources.collect(), *map(self._family, list(metrics.DECLARED.values()))]
        if self._process is not None:
            for sample in (sample for family in own for sample in family.samples):
                sample.labels[_PROCESS] = str(self._process)
        for family in (*own, *(each for child in self._children for each in _scrape(child))):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return iter(families.values())

    def _family(self, metric: metrics.Metric) -> core.Metric:
        name, meaning, names = metric.name, metric.meaning, (*metric.labels, "role")
        if isinstance(metric, metrics.Histogram):
            histogram = core.HistogramMetricFamily(name, meaning, labels=names)
            bounds = [*map(str, metric.bounds), "+Inf"]
            for labels, buckets in metric.values.copy().items():
                counts = list(zip(bounds, accumulate(buckets.counts.copy()), strict=True))
                histogram.add_metric((*labels, self._role), counts, buckets.total)
            return histogram
        family: core.GaugeMetricFamily | core.CounterMetricFamily
        if isinstance(metric, metrics.Gauge):
            family, values = core.GaugeMetricFamily(name, meaning, labels=names), metric.read()
        else:
            assert isinstance(metric, metrics.Counter)
            family = core.CounterMetricFamily(name, meaning, labels=names)
            values = metric.values.copy()
        for labels, value in values.items():
            family.add_metric((*labels, self._role), value)
        return family


def _scrape(address: str) -> list[core.Metric]:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}/metrics", timeout=_CHILD_SECONDS) as response:
            families = parser.text_string_to_metric_families(response.read().decode())
    except OSError as error:
        _log.warning("No metrics from the child process at %s: %s", address, error)
        return []
    return [
        family
        for family in families
        if family.name.startswith("tokenloom:") or any(_PROCESS in s.labels for s in family.samples)
    ]
