import json

import pytest

from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.processes import free_port, wait_until
from tests.support.watching import Collector, Scrape


class Watched(Cluster):
    """Every role with metrics, traces and JSON logs. `idle` is a model that has no worker."""

    def start_roles(self, folder):
        self.collector = self.enter_context(Collector())
        self.shared_flags = "--log-format=json", "--otlp-endpoint", self.collector.url
        self.env, self.metrics, self.http_port = {"OTEL_BSP_SCHEDULE_DELAY": "20"}, {}, free_port()
        self.redis()
        self.roles = [self.tokenizer(f"--model=idle={folder}"), self.new_worker()]
        self.front = self.gateway("--http-port", self.http_port, "--max-connection-age=1")
        self.wait_for_workers(1, self.front)
        self.caller = self.client(self.front, model="tiny")
        return self

    def start(self, *arguments, **options):
        process = super().start(*arguments, "--metrics-port", port := free_port(), **options)
        self.metrics[process] = f"127.0.0.1:{port}"
        return process

    def new_worker(self):
        return self.worker("--kv-cache-tokens=320", "--drain-timeout=0", pace=0.003)

    def scrape(self):
        return Scrape(*(at for process, at in self.metrics.items() if process.poll() is None))

    def logged(self, request_id):
        def found():
            lines = map(json.loads, self.front.output().splitlines())
            return [line for line in lines if line.get("request_id") == request_id]

        return wait_until(found, 30)


@pytest.fixture(scope="module")
def watched(tmp_path_factory, integration):
    tiny.save_model(folder := tmp_path_factory.mktemp("model"))
    with Watched(folder) as cluster:
        yield cluster.start_roles(folder)
