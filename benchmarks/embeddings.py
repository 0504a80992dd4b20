"""Embedding many texts through gRPC, against engines that run in their caller's process."""

import random

import numpy as np
from tokenizers import Tokenizer

from benchmarks.bench import Bench, folder, prose
from benchmarks.comparison import OURS, Engine, Rounds, heading, row
from benchmarks.workload import EMBEDDING_MODEL

_CLASSES = {"sentence-transformers": "SentenceTransformers", "ONNX Runtime": "OnnxRuntime"}
_BATCHES = (1, 4, 16)  # Each peer sorts the texts by length, and is credited with its fastest.


def embeddings(bench: Bench) -> None:
    chance, model = random.Random(0), folder(EMBEDDING_MODEL)
    count = bench.sizes.embedded_texts
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def text_of(tokens: int) -> str:
        """Counted in the model's own tokens, with its two special ones."""
        text = prose().take(2 * tokens).text
        return text[: tokenizer.encode(text).offsets[:-1][: tokens - 1][-1][1]]

    texts = [text_of(chance.randint(5, 250)) for _ in range(count)]
    rivals = bench.peer_names(able=_CLASSES)
    engines: dict[str, list[Engine]] = {OURS: [bench.serve_cold(model=EMBEDDING_MODEL)]}
    for name in rivals:
        kind = f"benchmarks.peers.embedding:{_CLASSES[name]}"
        engines[name] = [bench.peer_cold(kind, model, size) for size in _BATCHES]
    for engine in (each for setups in engines.values() for each in setups):
        engine.timed("embed", texts[:32])
    rounds = Rounds(engines, "embed", lambda: texts, bench.rounds, rivals)
    heading(
        f"Embedding {count} texts of 5 to 250 tokens with {EMBEDDING_MODEL}",
        *("engine", "texts a second", f"{OURS} against it", "largest difference in a value"),
    )
    row(OURS, rounds.rate(OURS, count), rounds.lead(), "")
    for name in rivals:
        gap = np.abs(np.subtract(rounds.results[OURS][:count], rounds.results[name][:count])).max()
        row(name, rounds.rate(name, count), rounds.speed_up(name), f"{gap:.1e}")
