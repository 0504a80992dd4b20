"""`tokenloom batch`: its memory as files grow, and what it costs an interactive caller."""

import contextlib
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.bench import Bench, prose
from benchmarks.comparison import heading, row
from benchmarks.memory import peak_mib
from tests.support import tiny
from tests.support.processes import Deployment, Process

BACKGROUND_ROWS = 5_000


def _start(service: Deployment, folder: Path, rows: int, new_tokens: int) -> Process:
    passages = [" ".join(prose().take(8).text.split()) for _ in range(100)]
    source = folder / f"{rows}.txt"
    source.write_text("".join(f"{n} {passages[n % 100]}\n" for n in range(rows)))
    return service.start(
        *("batch", source, "--output", source.with_suffix(".jsonl"), "--address", service.address),
        *("--max-new-tokens", new_tokens, "--ignore-eos"),
    )


def memory(sizes: tuple[int, ...]) -> None:
    """A tiny model makes the rows quick, and leaves any growth nowhere to hide."""
    heading(
        "A batch job on a tiny model: peak memory",
        *("rows", "the command", "the gateway", "the worker", "rows a second"),
    )
    with tempfile.TemporaryDirectory() as name:
        tiny.save_model((folder := Path(name)) / "model")
        for rows in sizes:
            with Deployment() as service:
                flags = ("--model", folder / "model", "--threads=1", "--prefix-cache-tokens=16384")
                gateway = service.serve(*flags)
                worker = next(child for child in gateway.children() if "worker" in child.cmdline())
                start, job = time.perf_counter(), _start(service, folder, rows, 4)
                while job.poll() is None:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        peak = peak_mib(job)
                    time.sleep(0.1)
                assert job.returncode == 0, job.output()
                rate = f"{rows / (time.perf_counter() - start):.0f}"
                row(rows, peak, peak_mib(gateway), peak_mib(worker), rate)


def beside_a_job(bench: Bench) -> None:
    def first_token_ms() -> str:
        texts = [prose().take(8).text for _ in range(15)]
        times = [bench.service.timed("first_token", text)[0] * 1000 for text in texts]
        return f"{median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"

    heading("Time to first token, an 8-token prompt", "idle", "beside a batch job")
    idle = first_token_ms()
    with tempfile.TemporaryDirectory() as name:
        job = _start(bench.service, folder := Path(name), BACKGROUND_ROWS, 16)
        output = folder / f"{BACKGROUND_ROWS}.jsonl"
        job.wait_until(lambda: output.exists() and output.stat().st_size)
        row(idle, first_token_ms())
        job.terminate()
        job.wait()


def batch(bench: Bench) -> None:
    memory(bench.sizes.batch_rows)
    beside_a_job(bench)
