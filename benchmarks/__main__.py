import argparse
import platform
import re
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import sections
from benchmarks.live import live
from benchmarks.peers import CTranslate2, Peer, Transformers
from benchmarks.service import Service
from benchmarks.structured import structured
from benchmarks.transcription import transcription
from benchmarks.workload import MODEL, THREADS, Job, Prose
from tokenloom.runtime.hub import ModelSource, fetch

SECTIONS = sections.SECTIONS | {each.__name__: each for each in (structured, transcription, live)}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--only", action="append", choices=SECTIONS)
    arguments = parser.parse_args()

    folder = fetch(ModelSource.parse(MODEL), weights=True)
    prose = Prose(Tokenizer.from_file(str(folder / "tokenizer.json")))
    with Service(arguments.backend) as service:
        service.launch()
        peers = {
            "transformers": [Peer(Transformers, folder)],
            "CTranslate2": [Peer(CTranslate2, folder, replicas) for replicas in (1, THREADS)],
        }
        versions = ", ".join(f"{name} {version(name)}" for name in peers)
        print(f"{MODEL}, float32, {THREADS} threads of {processor()}, {service.backend}")
        print(f"{versions}; medians of {arguments.rounds} rounds, with ranges in brackets")

        bench = sections.Bench(service, peers, prose, arguments.rounds)
        sections.start_up(bench)
        for peer in (setup for setups in peers.values() for setup in setups):
            service.enter_context(peer).timed("generate", Job([prose.take(32)] * 8, 8))  # Warm-up.
        for name in arguments.only or SECTIONS:
            SECTIONS[name](bench)


if __name__ == "__main__":
    main()
