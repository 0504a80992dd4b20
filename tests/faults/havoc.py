"""Two gateways, three workers and two tokenizer workers, and the faults that befall them."""

import contextlib
import re
import time
import urllib.request
from collections import Counter

from tests.support.cluster import Cluster
from tests.support.processes import free_port
from tests.support.relay import Relay

_WORKER_TIMEOUT = 2


class Havoc(Cluster):
    """Each fault is healed by the time that `inflict` returns."""

    def __init__(self, model, cache, chance):
        super().__init__(model, "--log-format=json")
        self._cache, self._chance = cache, chance
        self._counted = Counter()  # By workers that have ended.
        self.every_process = []

    def start_roles(self):
        self._redis = self.redis()
        self._tokenizers = [self.tokenizer(), self.tokenizer()]
        self._worker_ports = [free_port(), free_port()]
        self._relays = [self.enter_context(Relay(port)) for port in self._worker_ports]
        self.gateways = [self._new_gateway(index, free_port()) for index in range(2)]
        self.workers = [self._new_worker() for _ in range(3)]
        self.wait_for_workers(3, *self.gateways)

    def start(self, *arguments, **options):
        self.every_process.append(process := super().start(*arguments, **options))
        return process

    def draw(self, count):
        """Every kind comes once before any comes twice."""
        kinds = [name.removeprefix("_fault_") for name in dir(self) if name.startswith("_fault_")]
        rounds = (self._chance.sample(kinds, len(kinds)) for _ in range(count))
        return [kind for each in rounds for kind in each][:count]

    def inflict(self, name):
        getattr(self, f"_fault_{name}")()

    def cache_counts(self):
        return sum(map(_cache_counts, self.workers), self._counted)

    def _new_gateway(self, index, port):
        return self.gateway(
            *("--worker-port", self._worker_ports[index], "--drain-timeout=0.3"),
            *("--advertise-address", self._relays[index].address),
            *("--worker-timeout", _WORKER_TIMEOUT),
            port=port,
        )

    def _new_worker(self):
        """Its cache is so small that rows are preempted too."""
        sizes = ("--kv-cache-tokens=5000", "--step-tokens", self._chance.choice([96, 256]))
        disk = ("--prefix-cache-dir", self._cache, "--prefix-cache-disk-mib=64")
        metrics = ("--metrics-port", port := free_port())
        worker = self.worker(*sizes, *disk, *metrics, "--drain-timeout=0.3", pace=0.01)
        worker.metrics = f"http://127.0.0.1:{port}/metrics"
        return worker

    def _end_one(self, processes, how):
        index = self._chance.randrange(len(processes))
        if processes is self.workers:
            self._counted += _cache_counts(processes[index])
        getattr(processes[index], how)()
        status = processes[index].wait()
        assert status == 0 or how == "kill", processes[index].output()
        return index

    def _replace_worker(self, how):
        self.workers[self._end_one(self.workers, how)] = self._new_worker()

    def _replace_gateway(self, how):
        index = self._end_one(self.gateways, how)
        self.gateways[index] = self._new_gateway(index, self.gateways[index].port)

    def _a_while(self):
        time.sleep(self._chance.choice([0.5, _WORKER_TIMEOUT + 1]))

    def _freeze(self, process):
        process.suspend()
        self._a_while()
        process.resume()

    def _fault_worker_killed(self):
        self._replace_worker("kill")

    def _fault_worker_drained(self):
        self._replace_worker("terminate")

    def _fault_worker_frozen(self):
        self._freeze(self._chance.choice(self.workers))

    def _fault_worker_partitioned(self):
        worker = self._chance.choice(self.workers)
        for relay in self._chance.sample(self._relays, self._chance.randint(1, 2)):
            relay.cut(worker)
        self._a_while()
        for relay in self._relays:
            relay.heal()

    def _fault_cached_blocks_damaged(self):
        for path in sorted(self._cache.glob("*/*/*")):
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                if self._chance.random() < 0.2:
                    file.seek(self._chance.randrange(4096))
                    file.write(self._chance.randbytes(8))

    def _fault_gateway_killed(self):
        self._replace_gateway("kill")

    def _fault_gateway_drained(self):
        self._replace_gateway("terminate")

    def _fault_gateway_frozen(self):
        self._freeze(self._chance.choice(self.gateways))

    def _fault_tokenizer_killed(self):
        index = self._end_one(self._tokenizers, "kill")
        self._tokenizers[index] = self.tokenizer(port=self._tokenizers[index].port)

    def _fault_redis_restarted_empty(self):
        self._end_one([self._redis], "kill")
        self._redis = self.redis()

    def _fault_redis_frozen(self):
        self._freeze(self._redis)

    def _fault_redis_full(self):
        (store := self.store()).config_set("maxmemory", 1)
        self._a_while()
        store.config_set("maxmemory", 0)

    def _fault_batches_stolen_and_junk_left(self):
        store = self.store()
        (model,) = self.client(self.gateways[0]).list_models()
        key = f"tokenloom:batches:{model.fingerprint}"
        for _ in range(3):
            store.blpop([key], 0.1)
        store.rpush(key, self._chance.randbytes(40))
        store.setrange("tokenloom:prefixes", 0, self._chance.randbytes(1 << 20))


def _cache_counts(worker):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(worker.metrics) as page:
        found = re.findall(
            r"(?m)^tokenloom:prefix_cache_(\w+)_total.* (\S+)$", page.read().decode()
        )
    return Counter({name: int(float(value)) for name, value in found})
