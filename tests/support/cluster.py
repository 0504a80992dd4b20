"""Any number of gateways, tokenizer workers and model workers around a Redis, on loopback."""

import contextlib
from functools import partial

import redis

from tests.support.forked import Forked
from tests.support.processes import free_port, start_redis, wait_until
from tests.support.sabotage import sabotage
from tokenloom import Client


class Cluster(contextlib.ExitStack):
    """Each method starts a process and returns it once it is ready. All end on exit."""

    def __init__(self, model, *shared_flags, env=None):
        super().__init__()
        self.model = f"tiny={model}"
        self.shared_flags, self.env = shared_flags, env
        self.redis_port = free_port()
        self.redis_url = f"redis://127.0.0.1:{self.redis_port}"
        self.tokenizer_ports = []

    def start(self, *arguments, env=None, prepare=None):
        role, *flags = arguments
        env = self.env if env is None else env
        process = Forked(role, *self.shared_flags, *flags, env=env, prepare=prepare)
        return self.enter_context(process)

    def redis(self, *flags):
        return start_redis(self, self.redis_port, *flags)

    def store(self):
        return self.enter_context(redis.from_url(self.redis_url))

    def tokenizer(self, *flags, port=None, model=None):
        """Gateways use those that were started before them."""
        port = port or free_port()
        if port not in self.tokenizer_ports:
            self.tokenizer_ports.append(port)
        process = self.start("tokenizer", "--port", port, "--model", model or self.model, *flags)
        process.port = port
        return process.wait_for("ready on")

    def gateway(self, *flags, port=None):
        port = port or free_port()
        tokenizers = ",".join(f"127.0.0.1:{each}" for each in self.tokenizer_ports)
        flags = ("--port", port, "--tokenizer", tokenizers, "--redis-url", self.redis_url, *flags)
        process = self.start("gateway", *flags)
        process.port, process.address = port, f"127.0.0.1:{port}"
        return process.wait_for("ready on")

    def worker(self, *flags, model=None, pace=0, hangs=False, env=None, wait=True):
        flags = ("--model", model or self.model, "--threads=1", *flags)
        prepare = partial(sabotage, pace, hangs)
        process = self.start(
            "worker", "--redis-url", self.redis_url, *flags, env=env, prepare=prepare
        )
        return process.wait_for("worker ready") if wait else process

    def client(self, *gateways, **options):
        return self.enter_context(Client([each.address for each in gateways], **options))

    def wait_for_workers(self, count, *gateways, **options):
        def count_at(client):
            return sum(model.workers for model in client.list_models())

        for gateway in gateways:
            with Client(gateway.address, **options) as client:
                wait_until(lambda: count_at(client) == count)
