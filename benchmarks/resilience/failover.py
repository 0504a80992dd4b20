"""How long streams pause when their worker is killed or frozen, with a spare one up."""

import re
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.comparison import heading, row
from benchmarks.workload import Prose
from tests.support.cluster import Cluster
from tokenloom import Client

PROMPT_TOKENS, NEW_TOKENS, FAULT_AFTER = 32, 64, 32
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "1, greedy": (1, {}),
    "1, sampled": (1, {"seed": 1, "top_p": 0.9}),
    "1, with 3 beams": (1, {"num_beams": 3, "no_repeat_ngram_size": 3}),
    "16, greedy": (16, {}),
}


def _disturbed(
    client: Client, workers: list[Any], prompts: list[list[int]], fault: str, **options: Any
) -> tuple[Any, float, float]:
    """Returns the victim, the seconds until the fault, and the longest gap in any stream."""
    cpu = {worker: worker.cpu_times().user for worker in workers}
    times: list[list[float]] = [[] for _ in prompts]
    tokens: list[list[int]] = [[] for _ in prompts]
    victim, start, before = None, time.perf_counter(), 0.0
    for delta in client.stream(prompts, **options):
        times[delta.prompt_index].append(time.perf_counter())
        tokens[delta.prompt_index] += delta.token_ids
        if not victim and min(map(len, tokens)) >= FAULT_AFTER:
            victim = max(workers, key=lambda worker: worker.cpu_times().user - cpu[worker])
            getattr(victim, fault)()
            before = time.perf_counter() - start
            times = [[time.perf_counter()] for _ in prompts]
    assert victim
    if fault != "kill":
        victim.kill()
    assert tokens == [answer.token_ids for answer in client.generate(prompts, **options)]
    return victim, before, max(b - a for each in times for a, b in pairwise(each))


def failover(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        f"The pause when a worker fails after {PROMPT_TOKENS} + {FAULT_AFTER} tokens; two workers "
        "of one thread, default timeouts",
        *("fault", "streams", "longest gap", "recomputing alone", "the rest, at worst"),
    )
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        client = cluster.client(gateway := cluster.gateway())
        workers, seen = [cluster.worker()], 0
        for fault, name in (("kill", "killed"), ("suspend", "frozen")):
            for case, (streams, options) in CASES.items():
                options = options | {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}
                gaps, costs = [], []
                while len(gaps) < rounds:
                    workers.append(cluster.worker())
                    cluster.wait_for_workers(2, gateway)
                    prompts = [prose.take(PROMPT_TOKENS).ids for _ in range(streams)]
                    victim, before, gap = _disturbed(client, workers, prompts, fault, **options)
                    workers.remove(victim)
                    cluster.wait_for_workers(1, gateway)
                    log, seen = gateway.output()[seen:], len(gateway.output())
                    lost = max(map(int, re.findall(r"(?:lost with|hedging) (\d+) rows", log)))
                    if not lost:
                        continue  # The fault came too late to show anything.
                    fresh = [prose.take(PROMPT_TOKENS + FAULT_AFTER).ids for _ in range(lost)]
                    start = time.perf_counter()
                    client.generate(fresh, max_new_tokens=1)
                    costs.append(before if "num_beams" in options else time.perf_counter() - start)
                    gaps.append(gap)
                rest = max(gap - cost for gap, cost in zip(gaps, costs, strict=True))
                row(name, case, *(f"{s:.2f} s" for s in (median(gaps), median(costs), rest)))
