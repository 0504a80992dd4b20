"""A model of billions of parameters in 4 bits: against llama.cpp on its files, and in our int4."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench import Bench, folder, prose
from benchmarks.comparison import OURS, Engines, Rounds, heading, ratio, row, spread
from benchmarks.peers import conversion, roster
from benchmarks.peers.process import Peer
from benchmarks.quality import Loss
from benchmarks.service import Service
from benchmarks.workload import Job

FILES = ("Q4_K_M", "Q4_0")
LLAMA_CPP, OPENVINO = "llama.cpp", "OpenVINO"
LLAMA_CPP_PEER = "benchmarks.peers.llama_cpp:LlamaCpp"
CONTEXT = 4096


def _gguf(bench: Bench, kind: str) -> Path:
    return conversion.cached_gguf(folder(bench.sizes.large_model), kind)


def _chats(bench: Bench, model: str, streams: int, **settings: object) -> Job:
    chats = [prose(model).chat() for _ in range(streams)]
    return Job(chats, bench.sizes.new_tokens, sampling=settings)


def _prompt(model: str, tokens: int) -> Job:
    return Job([prose(model).take(tokens)], 1)


def speeds(bench: Bench, title: str, for_chats: Engines, for_prompts: Engines, model: str) -> None:
    """The first engine is compared with the last, if that is a peer."""
    sizes, ours, peer = bench.sizes, next(iter(for_chats)), list(for_chats)[-1]
    columns: dict[str, tuple[Rounds, int]] = {}
    for streams in sizes.precision_streams:
        job, count = partial(_chats, bench, model, streams), bench.rounds_at(streams)
        work = streams * sizes.new_tokens
        columns[f"{streams} at once"] = Rounds(for_chats, "generate", job, count), work
    for tokens, count in zip(sizes.large_prompts, (bench.rounds, bench.long_rounds), strict=True):
        job = partial(_prompt, model, tokens)
        columns[f"a prompt of {tokens}"] = Rounds(for_prompts, "generate", job, count), tokens
    heading(f"{title}: tokens a second, generated in chats or read in prompts", "engine", *columns)
    for name in for_chats:
        row(name, *(rounds.rate(name, work) for rounds, work in columns.values()))
    if not peer.startswith(OURS):
        row(f"against {peer}", *(rounds.speed_up(peer, ours) for rounds, _ in columns.values()))


def _resident_mib(processes: Iterable[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes) >> 20


def _start_and_memory(bench: Bench, file: Path, with_peer: bool) -> None:
    """One engine runs at a time. The memory is read after a prompt that fills most of a context."""

    def ours() -> tuple[Service, float]:
        service = Service(str(file), *bench.worker_flags, f"--kv-cache-tokens={CONTEXT}")
        service.launch()
        return service, service.start_seconds

    def theirs() -> tuple[Peer, float]:
        start = time.perf_counter()
        peer = Peer(LLAMA_CPP_PEER, file, 1, CONTEXT)
        peer.timed("generate", _prompt(bench.sizes.large_model, 2))  # Its server warms up likewise.
        return peer, time.perf_counter() - start

    starts: dict[str, Callable[[], tuple[Service | Peer, float]]] = {OURS: ours}
    starts |= {LLAMA_CPP: theirs} if with_peer else {}
    seconds: dict[str, list[float]] = {name: [] for name in starts}
    memory = {}
    for _ in range(bench.rounds):
        for name, start in starts.items():
            engine, took = start()
            with engine:
                seconds[name].append(took)
                if name not in memory:
                    engine.timed(
                        "generate", _prompt(bench.sizes.large_model, bench.sizes.large_prompts[-1])
                    )
                    memory[name] = _resident_mib(engine.processes())
    heading(f"{file.name}, with a context of {CONTEXT}", "engine", "ready in", "memory, all roles")
    for name in starts:
        row(name, spread(seconds[name], ".1f", " s"), f"{memory[name]} MiB")
    if with_peer:
        row("ours against it", ratio(*seconds.values()), f"{memory[OURS] / memory[LLAMA_CPP]:.2f}x")


def _on_file(kind: str, bench: Bench) -> None:
    file, model = _gguf(bench, kind), bench.sizes.large_model
    for_chats = {OURS: [bench.serve(model=str(file), prose_of=model)]}
    for_prompts = dict(for_chats)
    for_chats[f"{OURS}, no speculation"] = [
        bench.serve("--speculation=off", model=str(file), prose_of=model)
    ]
    if bench.peer_names(able=[LLAMA_CPP]):
        slots = max(bench.sizes.precision_streams)
        for_chats[LLAMA_CPP] = [bench.peer(model, LLAMA_CPP_PEER, file, slots, 256)]
        for_prompts[LLAMA_CPP] = [bench.peer(model, LLAMA_CPP_PEER, file, 1, CONTEXT)]
    speeds(bench, f"{model} in {kind}", for_chats, for_prompts, model)


def _openvino(bench: Bench) -> tuple[str, Path, str]:
    source = folder(bench.sizes.large_model)
    converted = conversion.cached(OPENVINO, roster.release(OPENVINO), source, "int4")
    return "benchmarks.peers.openvino:OpenVINO", converted, "int4"


def int4(bench: Bench) -> None:
    model = bench.sizes.large_model
    engines: dict[str, list[Service | Peer]] = {}
    peer = _openvino(bench) if bench.peer_names(able=[OPENVINO]) else None
    engines[f"{OURS} int4"] = [ours := bench.serve("--precision=int4", model=model)]
    if peer:
        engines[f"{OPENVINO} int4"] = [bench.peer(model, *peer)]
    speeds(bench, f"{model} in int4", engines, engines, model)
    print(f"\n{OURS} was ready in {ours.start_seconds:.1f} s.")


def quantised(bench: Bench) -> None:
    for kind in FILES:
        bench.run(partial(_on_file, kind))


def quantised_start(bench: Bench) -> None:
    for kind in FILES:
        _start_and_memory(bench, _gguf(bench, kind), bool(bench.peer_names(able=[LLAMA_CPP])))


def quantised_quality(bench: Bench) -> None:
    """The service gives no whole distribution, so ours come from the same model in a process."""
    sizes, ours = bench.sizes, "benchmarks.bare_engine:BareModel"
    source = folder(sizes.large_model)
    passages = prose(sizes.large_model).spread(sizes.passages, sizes.passage_tokens)
    engines: dict[str, tuple[object, ...]] = {f"{OURS} int4": (ours, source, "int4")}
    for kind in FILES:
        engines[f"{OURS} {kind}"] = ours, _gguf(bench, kind), "auto"
        if bench.peer_names(able=[LLAMA_CPP]):
            engines[f"{LLAMA_CPP} {kind}"] = LLAMA_CPP_PEER, _gguf(bench, kind), 1, CONTEXT
    if bench.peer_names(able=[OPENVINO]):
        engines[f"{OPENVINO} int4"] = _openvino(bench)

    def measure(name: str, *arguments: object) -> tuple[list[np.ndarray], int]:
        with Peer(name, *arguments) as engine:
            logits = [engine.timed("logits", ids)[1] for ids in passages]
            return logits, engine.timed("weight_bytes", None)[1]

    reference, _ = measure(ours, source, "float32")
    heading(
        f"{sizes.large_model}: quality on {sum(len(ids) - 1 for ids in passages)} tokens",
        *("engine", "weights", "perplexity", "against float32", "KL divergence", "top-1 kept"),
    )
    for name, (kind, *arguments) in engines.items():
        logits, size = measure(str(kind), *arguments)
        loss = Loss.of(logits, reference, passages)
        row(
            *(name, f"{size / 1e6:.0f} MB", f"{loss.perplexity:.2f}", f"{loss.growth:+.2%}"),
            *(f"{loss.divergence:.4f}", f"{loss.choices_kept:.1%}"),
        )


def large_speculation(bench: Bench) -> None:
    model = bench.sizes.large_model
    engines = {"on": [on := bench.serve(model=model)]}
    engines["off"] = [off := bench.serve("--speculation=off", model=model)]
    heading(
        f"{model} at the default precision, chats: generated tokens a second",
        *("decoding", "streams", "with speculation", "without", "gain", "rows equal"),
    )
    cases = [("greedy", {}, 1)]
    cases += [("sampled", {"temperature": 1, "seed": 1}, n) for n in bench.sizes.precision_streams]
    for name, settings, streams in cases:
        job = partial(_chats, bench, model, streams, **settings)
        rounds = Rounds(engines, "generate", job, bench.rounds_at(streams))
        rates = (rounds.rate(each, streams * bench.sizes.new_tokens) for each in engines)
        row(name, streams, *rates, rounds.speed_up("off", "on"), rounds.agreement("off", "on"))
    sizes = [_resident_mib([each.worker_process]) for each in (on, off)]
    print(
        f"\nReady in {on.start_seconds:.1f} s with speculation and {off.start_seconds:.1f} s "
        f"without. The worker holds {sizes[0]} MiB and {sizes[1]} MiB."
    )
