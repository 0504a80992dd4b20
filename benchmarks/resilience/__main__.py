import argparse

from tokenizers import Tokenizer

from benchmarks.resilience.conversations import conversations, restart, simulation
from benchmarks.resilience.costs import costs
from benchmarks.resilience.failover import failover
from benchmarks.resilience.fleet import fleet
from benchmarks.resilience.large_requests import large_requests
from benchmarks.resilience.overload import overload
from benchmarks.workload import MODEL, Prose
from tokenloom.runtime.hub import ModelSource, fetch

SECTIONS = {
    each.__name__: each
    for each in (
        failover,
        overload,
        large_requests,
        fleet,
        costs,
        conversations,
        simulation,
        restart,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-faults ARGS=")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only",
        action="append",
        choices=SECTIONS,
        help="restart runs only if it is named: its model is 3 GB",
    )
    arguments = parser.parse_args()

    folder = fetch(ModelSource.parse(MODEL), weights=True)
    prose = Prose(Tokenizer.from_file(str(folder / "tokenizer.json")))
    for name in arguments.only or [name for name in SECTIONS if name != "restart"]:
        SECTIONS[name](folder, prose, arguments.rounds)


if __name__ == "__main__":
    main()
