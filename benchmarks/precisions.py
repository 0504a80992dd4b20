"""Each precision's speed beside its quality, and the same for the peers' 8-bit modes."""

from functools import partial

from benchmarks.bench import Bench, prose
from benchmarks.comparison import OURS, Engines, Rounds, heading, row
from benchmarks.quality import choices_kept, perplexity
from benchmarks.workload import MODEL, SECOND_MODEL

PRECISIONS = ("float32", "bfloat16", "int8")
PEER_MODES = {"OpenVINO": "int8 weights", "llama.cpp": "Q8_0", "CTranslate2": "int8"}
PLAIN = ("--speculation=off", "--no-screen-head")
FLOAT32, INT8 = f"{OURS} float32", f"{OURS} int8"


def _ours(bench: Bench, model: str, *flags: str) -> Engines:
    return {
        f"{OURS} {precision}": [bench.serve(f"--precision={precision}", *flags, model=model)]
        for precision in PRECISIONS
    }


def _table(model: str, bench: Bench) -> None:
    sizes = bench.sizes
    started = bench.peers(bench.peer_names(able=PEER_MODES), model, "int8")
    peers = {f"{name} {PEER_MODES[name]}": setups for name, setups in started.items()}
    engines = {**_ours(bench, model), **peers}
    plain = {f"{name}, plain": setups for name, setups in _ours(bench, model, *PLAIN).items()}
    table = {
        streams: Rounds(
            {**engines, **(plain if streams == 1 else {})},
            *("generate", partial(bench.job, streams, model)),
            *(bench.rounds if streams == 1 else bench.long_rounds, peers),
        )
        for streams in sizes.precision_streams
    }
    passages = prose(model).spread(sizes.passages, sizes.passage_tokens)
    predictions = {
        name: [setups[0].timed("predict", ids)[1] for ids in passages]
        for name, setups in engines.items()
    }
    reference = predictions[FLOAT32]
    heading(
        f"{model}, greedy, {sizes.shape}: generated tokens a second, and quality on "
        f"{sum(len(each.logprobs) for each in reference)} tokens",
        *("engine", *(f"{streams} at once" for streams in table)),
        *("1, no speculation or screening", "perplexity", "against float32", "top-1 choices kept"),
    )
    for name, own in predictions.items():
        row(
            name,
            *(rounds.rate(name, streams * sizes.new_tokens) for streams, rounds in table.items()),
            table[1].rate(f"{name}, plain", sizes.new_tokens),
            f"{perplexity(own):.2f}",
            f"{perplexity(own) / perplexity(reference) - 1:+.2%}",
            f"{choices_kept(own, reference):.1%}",
        )
    if peers:
        leads = (rounds.lead(INT8) for rounds in table.values())
        row(f"{INT8} against the fastest peer", *leads, table[1].lead(f"{INT8}, plain"), "", "", "")
    gains = [rounds.speed_up(FLOAT32, INT8) for rounds in table.values()]
    gains.append(table[1].speed_up(f"{FLOAT32}, plain", f"{INT8}, plain"))
    row(f"{INT8} against float32", *gains, "", "", "")


def precisions(bench: Bench) -> None:
    for model in (MODEL, SECOND_MODEL):
        bench.run(partial(_table, model))  # One model's engines end before the other's start.
