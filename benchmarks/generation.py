"""Generation in float32, against the peers."""

import random
from functools import partial
from itertools import accumulate
from statistics import median

from benchmarks import chart
from benchmarks.bench import Bench, prose
from benchmarks.comparison import OURS, Engines, Rounds, heading, row, share, spread
from benchmarks.memory import peak_mib
from benchmarks.workload import SECOND_MODEL, THREADS, Job, Request

UNAIDED = f"{OURS}, no speculation"
JUDGE = "transformers"
ARRIVALS_A_SECOND = 10


def _heading(title: str, ours: Engines, peers: Engines) -> None:
    leads = (f"{name} against the fastest peer" for name in ours if peers)
    heading(f"{title}: generated tokens a second", "streams", *ours, *peers, *leads)


def _row(bench: Bench, rounds: Rounds, ours: Engines, peers: Engines) -> None:
    streams, new_tokens = len(rounds.jobs[0].prompts), bench.sizes.new_tokens
    assert all(len(ids) == new_tokens for rows in rounds.results.values() for ids in rows)
    rates = (rounds.rate(name, streams * new_tokens) for name in (*ours, *peers))
    row(streams, *rates, *(rounds.lead(name) for name in ours if peers))


def _print_agreement(table: list[Rounds]) -> None:
    judge = JUDGE if table[0].ran(JUDGE) else OURS
    shares = [
        f"{name} {share([match for rounds in table for match in rounds.matches(judge, name)])}"
        for name in table[0].seconds
        if name != judge
    ]
    if shares:
        print(f"\nRows with the same tokens as {judge}: {'; '.join(shares)}.")


def greedy(bench: Bench) -> None:
    ours = {OURS: [bench.service], UNAIDED: [bench.serve("--speculation=off")]}
    peers = bench.peers(bench.peer_names())
    _heading(f"GPT-2, greedy, {bench.sizes.shape}", ours, peers)
    table = {}
    for streams in bench.sizes.streams:
        job = partial(bench.job, streams)
        table[streams] = Rounds({**ours, **peers}, "generate", job, bench.rounds, peers)
        _row(bench, table[streams], ours, peers)
    _print_agreement(list(table.values()))
    print(f"The gateway's peak memory so far: {peak_mib(bench.service.gateway_process)}.")
    if bench.chart:
        panels = {
            f"{streams} stream{'s' * (streams > 1)}": {
                name: streams * bench.sizes.new_tokens / median(seconds)
                for name, seconds in rounds.seconds.items()
            }
            for streams, rounds in table.items()
        }
        title = f"Generated tokens a second: GPT-2, float32, greedy, {THREADS} threads"
        bench.chart.write_text(chart.bars(title, panels, list(ours)))


def smollm2(bench: Bench) -> None:
    model = SECOND_MODEL
    ours = {OURS: [bench.serve(model=model)]}
    peers = bench.peers(bench.peer_names(), model)
    _heading(f"SmolLM2-135M, greedy, {bench.sizes.shape}", ours, peers)
    table: list[Rounds] = []
    for streams in bench.sizes.few_streams:
        # In a crowd transformers is slow, and its tokens have been compared by then.
        spared = bench.chosen_peers is None and streams > 8
        rivals = {name: setups for name, setups in peers.items() if name != JUDGE or not spared}
        job, count = partial(bench.job, streams, model), bench.rounds_at(streams)
        table.append(Rounds({**ours, **rivals}, "generate", job, count, rivals))
        _row(bench, table[-1], ours, peers)
    _print_agreement(table)


def beams(bench: Bench) -> None:
    ours = {OURS: [bench.service]}
    peers = bench.peers(bench.peer_names(able=["CTranslate2", JUDGE]))
    _heading(f"3 beams, {bench.sizes.shape}", ours, peers)
    job = partial(bench.job, bench.sizes.streams[1], beams=3)
    rounds = Rounds({**ours, **peers}, "generate", job, bench.rounds, peers)
    _row(bench, rounds, ours, peers)
    _print_agreement([rounds])


def _requests(bench: Bench) -> list[Request]:
    """The times and lengths are the same in every round, and the prompts are not."""
    chance, sizes = random.Random(0), bench.sizes
    gaps = [chance.expovariate(ARRIVALS_A_SECOND) for _ in range(sizes.requests - 1)]
    return [
        Request(
            arrival,
            prose().take(chance.randint(8, sizes.longest_prompt)),
            chance.randint(8, sizes.longest_output),
        )
        for arrival in accumulate(gaps, initial=0)
    ]


def arrivals(bench: Bench) -> None:
    peers = bench.peers(bench.peer_names("OpenVINO", able=["OpenVINO", "llama.cpp"]))
    engines = {OURS: [bench.service], **peers}
    rounds = Rounds(engines, "answer", partial(_requests, bench), bench.long_rounds, peers)
    requests = rounds.jobs[0]
    lengths = [request.new_tokens for request in requests]
    assert all(list(map(len, rows[: len(lengths)])) == lengths for rows in rounds.results.values())
    heading(
        f"GPT-2, {len(requests)} requests arriving over {requests[-1].arrival:.0f} s, with "
        f"{sum(len(r.prompt.ids) for r in requests)} prompt tokens and {sum(lengths)} to generate",
        *("engine", "seconds", "generated tokens a second", f"{OURS} against it"),
    )
    for name in engines:
        lead = rounds.speed_up(name) if name in peers else ""
        row(name, spread(rounds.seconds[name], ".1f"), rounds.rate(name, sum(lengths)), lead)
    _print_agreement([rounds])


def first_token(bench: Bench) -> None:
    peers, tokens = bench.peers(bench.peer_names()), bench.sizes.long_prompt
    engines = {OURS: [bench.service], **peers}

    def job() -> Job:
        return Job([prose().take(tokens)], 1)

    Rounds(engines, "generate", job, 1)  # Some engines prepare kernels for each new shape.
    rounds = Rounds(engines, "generate", job, bench.rounds, peers)
    heading(
        f"GPT-2, a {tokens}-token prompt: milliseconds to the first token",
        *(*engines, "against the fastest peer"),
    )
    row(*(spread([1000 * s for s in rounds.seconds[name]]) for name in engines), rounds.lead())
