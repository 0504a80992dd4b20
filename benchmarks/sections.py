"""The benchmark's tables."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.comparison import OURS, Engines, Rounds, heading, row
from benchmarks.service import Service
from benchmarks.workload import Job, Prose

PROMPT_TOKENS, NEW_TOKENS = 32, 64


@dataclass(frozen=True)
class Bench:
    service: Service
    peers: Engines
    prose: Prose
    rounds: int

    @property
    def engines(self) -> Engines:
        return {OURS: [self.service], **self.peers}

    def job(self, streams: int) -> Job:
        return Job([self.prose.take(PROMPT_TOKENS) for _ in range(streams)], NEW_TOKENS)


def _peak_mib(process: psutil.Process) -> str:
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        return "not measured"
    return f"{int(status.read_text().partition('VmHWM:')[2].split()[0]) / 1024:.0f} MiB"


def start_up(bench: Bench) -> None:
    """Must come first, while the service has answered nothing."""
    service = bench.service
    jobs = [Job([bench.prose.take(PROMPT_TOKENS)], 16) for _ in range(10)]
    times = [f"{service.timed('generate', job)[0] * 1000:.0f}" for job in jobs]
    code = "import time; t = time.time(); from tokenloom import Client; print(time.time() - t)"
    imported = float(subprocess.check_output([sys.executable, "-c", code]))
    heading("Start-up", "measure", "value")
    row("`serve` until SERVING", f"{service.start_seconds:.1f} s")
    row("the first ten requests, 32 + 16 tokens", f"{', '.join(times)} ms")
    row("the worker's peak memory so far", _peak_mib(service.worker_process))
    row("importing the client", f"{imported:.2f} s")


def greedy(bench: Bench) -> None:
    heading(
        f"Greedy, {PROMPT_TOKENS} + {NEW_TOKENS} tokens: generated tokens a second",
        *("streams", *bench.engines),
        *(f"against {peer}" for peer in bench.peers),
        "rows equal to transformers'",
    )
    for streams in (1, 8, 32, 64):
        rounds = Rounds(bench.engines, "generate", lambda n=streams: bench.job(n), bench.rounds)
        assert all(len(ids) == NEW_TOKENS for rows in rounds.results.values() for ids in rows)
        row(
            streams,
            *(rounds.rate(name, streams * NEW_TOKENS) for name in bench.engines),
            *map(rounds.speed_up, bench.peers),
            rounds.agreement("transformers"),
        )
    heading("Peak memory after that load", "process", "value")
    row("gateway", _peak_mib(bench.service.gateway_process))
    row("model worker, with its KV cache", _peak_mib(bench.service.worker_process))


SECTIONS = {"greedy": greedy}
