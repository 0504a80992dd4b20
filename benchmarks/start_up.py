"""How soon a service answers, from the hub's cache and from an export, and its worker's memory."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bench import Bench, folder, prose
from benchmarks.comparison import heading, row, spread
from benchmarks.memory import peak_mib
from benchmarks.service import Service
from benchmarks.workload import LARGE_MODEL, MODEL, THREADS, Job
from tests.support import processes

REQUESTS = 10
_ONE_TOKEN = f"""
import sys, torch, transformers
torch.set_num_threads({THREADS})
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("Hello", return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
model.generate(**ids, max_new_tokens=1)
"""


def _measure(bench: Bench, name: str, model: str, *flags: str) -> None:
    sizes = bench.sizes
    with Service(model, *bench.worker_flags, *flags) as service:
        service.launch()
        jobs = [
            Job([prose().take(sizes.prompt_tokens)], sizes.new_tokens // 4) for _ in range(REQUESTS)
        ]
        first, *later = [service.timed("generate", job)[0] * 1000 for job in jobs]
        memory = service.worker_process.memory_info()
        row(
            name,
            f"{service.start_seconds:.1f} s",
            f"{first:.0f} ms",
            spread(later, unit=" ms"),
            f"{memory.rss >> 20} MiB",
            f"{memory.shared >> 20} MiB" if hasattr(memory, "shared") else "not measured",
            peak_mib(service.worker_process),
        )


def start_up(bench: Bench) -> None:
    sizes, notes = bench.sizes, []
    folder(MODEL)  # A download is not part of starting.
    heading(
        f"GPT-2's start-up and first {REQUESTS} requests, "
        f"{sizes.prompt_tokens} + {sizes.new_tokens // 4} tokens",
        *("model", "`serve` until SERVING", "first request", "later ones"),
        *("the worker's memory", "of it, shared files", "its peak"),
    )
    _measure(bench, "the checkpoint", MODEL)
    _measure(bench, "the same, without a draft copy", MODEL, "--speculation=off")
    _measure(bench, "nor a screen for the head", MODEL, "--speculation=off", "--no-screen-head")
    for precision in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as scratch:
            start, flag, target = (
                time.perf_counter(),
                f"--precision={precision}",
                Path(scratch, "m"),
            )
            done = processes.run("export", flag, MODEL, target)
            assert done.returncode == 0, done.stderr
            notes.append(f"Exporting in {precision} took {time.perf_counter() - start:.1f} s.")
            _measure(bench, f"an export in {precision}", str(target), flag)
    code = "import time; t = time.time(); from tokenloom import Client; print(time.time() - t)"
    imported = float(subprocess.check_output([sys.executable, "-c", code]))
    print(f"\n{' '.join(notes)} Importing the client takes {imported:.2f} s.")


def loading(bench: Bench) -> None:
    """Every time counts from the start of a process, with the files in the page cache."""
    path, ours, peaks = str(folder(LARGE_MODEL)), [], []
    theirs: dict[str, list[float]] = {"float32": [], "bfloat16": []}
    for _ in range(bench.rounds):
        with Service(path, *bench.worker_flags) as service:
            service.launch()
            ours.append(service.start_seconds)
            held = service.worker_process.memory_info().rss >> 20
            peaks.append(int(peak_mib(service.worker_process).split()[0]) / held)
        for dtype, seconds in theirs.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", _ONE_TOKEN, path, dtype], check=True)
            seconds.append(time.perf_counter() - start)
    heading(
        f"{LARGE_MODEL}: seconds from the checkpoint to SERVING, or to transformers' first token",
        *("Tokenloom", "transformers, float32", "transformers, bfloat16"),
        *("the worker's memory", "its peak, against that"),
    )
    seconds = (spread(each, ".1f") for each in (ours, *theirs.values()))
    row(*seconds, f"{held} MiB", f"{max(peaks):.2f}x")
