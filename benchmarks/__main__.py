import argparse
import contextlib
import os
import platform
import re
import shlex
import sys
import time
import traceback
from pathlib import Path

from benchmarks.adapters import adapters
from benchmarks.batch_jobs import batch
from benchmarks.bench import Bench
from benchmarks.decoding import prefix, sampled, sampling, scoring
from benchmarks.embeddings import embeddings
from benchmarks.generation import arrivals, beams, first_token, greedy, smollm2
from benchmarks.host import host
from benchmarks.hybrid import experts, hybrid_conversation
from benchmarks.limits import limits
from benchmarks.live import live
from benchmarks.peers import roster
from benchmarks.planning import planning
from benchmarks.precisions import precisions
from benchmarks.quantised import (
    int4,
    large_speculation,
    quantised,
    quantised_quality,
    quantised_start,
)
from benchmarks.serving import gaps, overhead, workers
from benchmarks.sharing import conversations, fairness
from benchmarks.sizes import QUICK, Sizes
from benchmarks.start_up import loading, start_up
from benchmarks.structured import structured
from benchmarks.tools import large_tools, tools
from benchmarks.transcription import recording, transcription
from benchmarks.workload import THREADS
from tokenloom_model.backends.cpu.library import runnable_builds

GROUPS = {
    "speed": [
        *(limits, greedy, sampled, arrivals, first_token, smollm2),
        *(overhead, gaps, workers, planning, host, precisions, start_up),
    ],
    "features": [
        *(sampling, beams, scoring, prefix, conversations, fairness),
        *(batch, structured, tools, embeddings, adapters, transcription, recording, live),
    ],
    "large": [quantised, quantised_start, quantised_quality, int4, large_speculation, loading],
    "hybrid": [experts, hybrid_conversation],
}
USUAL_GROUPS = ("speed", "features")  # The others need models of several GB.
SECTIONS = GROUPS | {each.__name__: [each] for group in GROUPS.values() for each in group}
SECTIONS["large_tools"] = [large_tools]  # In no group, since it downloads 6 GB more.


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.machine()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    backends = ["reference", *(f"cpu-{build}" for build in runnable_builds())]
    add, several = parser.add_argument, {"action": "extend", "nargs": "+"}
    add("--only", choices=SECTIONS, metavar="NAME", help=", ".join(SECTIONS), **several)
    add("--peers", choices=[*roster.PEERS, "none"], help="default: by section", **several)
    add("--rounds", type=positive, help="default: 3, or 1 with --quick")
    add("--long-rounds", type=positive, default=1, help="for the long measurements; default: 1")
    add("--backend", default=backends[-1], choices=["auto", *backends], help="default: the fastest")
    add("--worker-flags", default="", metavar="FLAGS", help="given to every worker of ours")
    add("--chart", type=Path, metavar="FILE", help="draw the greedy section as SVG")
    add("--quick", action="store_true", help="tiny sizes, only to check that it all runs")
    arguments = parser.parse_args()
    chosen = (each for name in arguments.only or USUAL_GROUPS for each in SECTIONS[name])
    arguments.sections = list(dict.fromkeys(chosen))
    if arguments.chart and greedy not in arguments.sections:
        parser.error("--chart draws the greedy section, which --only leaves out")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {arguments.chart.parent}")
    return arguments


def main() -> None:
    arguments = parse()
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    peers = arguments.peers and [roster.PEERS[name] for name in arguments.peers if name != "none"]
    failed = []
    with contextlib.ExitStack() as whole_run:
        bench = Bench(
            sizes=QUICK if arguments.quick else Sizes(),
            rounds=arguments.rounds or (1 if arguments.quick else 3),
            long_rounds=arguments.long_rounds,
            worker_flags=[f"--backend={arguments.backend}", *shlex.split(arguments.worker_flags)],
            chosen_peers=peers,
            chart=arguments.chart,
            whole_run=whole_run,
        )
        print(f"{THREADS} threads of {processor()}, {' '.join(bench.worker_flags)}")
        print(
            ", ".join(map(roster.release, bench.peer_names(able=roster.PEERS.values())))
            or "No peers"
        )
        print("Medians of the rounds, with their range in brackets if there were several")
        for section in arguments.sections:
            start = time.perf_counter()
            try:
                bench.run(section)
            except Exception:  # The other sections of a long run are still worth having.
                traceback.print_exc()
                failed.append(section.__name__)
            print(f"\n[{section.__name__}: {time.perf_counter() - start:.0f} s]", flush=True)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
