"""The machine's own limits, on as many threads as the engines get."""

import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.comparison import heading, row
from benchmarks.workload import THREADS

FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", f"-DTHREADS={THREADS}")


def limits(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, program = Path(__file__).with_suffix(".c"), Path(scratch, "limits")
        subprocess.run([os.environ.get("CC", "cc"), *FLAGS, source, "-o", program], check=True)
        bandwidth, arithmetic = map(float, subprocess.check_output(program).split())
    heading(f"The machine's limits on {THREADS} threads", "reading memory", "float32 arithmetic")
    row(f"{bandwidth / 1e9:.1f} GB/s", f"{arithmetic / 1e9:.0f} GFLOP/s")
