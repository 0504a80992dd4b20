"""How much of the free rate a format keeps."""

import time
from statistics import median
from typing import Any

from benchmarks.bench import Bench
from benchmarks.comparison import heading, ratio, row
from tokenloom import Client

_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "year": {"type": "integer", "minimum": 1900, "maximum": 2100},
        "kind": {"enum": ["statement", "expression", "type"]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,12}$"}},
        "summary": {"type": "string"},
    },
    "required": ["name", "year", "kind", "tags", "summary"],
    "additionalProperties": False,
}
# No answer to these is whole within 64 tokens, so every row runs as long as a free one.
FORMATS: dict[str, dict[str, Any]] = {
    "schema": {"json_schema": {"type": "array", "items": _RECORD, "minItems": 20}},
    "regex": {"regex": r"( [A-Z][a-z]{0,12}(,? [a-z]{1,12}){3,20}\.){30}"},
}


def _seconds(bench: Bench, streams: int, format: dict[str, Any]) -> float:
    """Rows sample, or they would all take much the same way through the format."""
    new_tokens = bench.sizes.new_tokens
    prompts = [prompt.text for prompt in bench.job(streams).prompts]
    settings = {"max_new_tokens": new_tokens, "temperature": 1, "ignore_eos": not format, **format}
    with Client(bench.service.address) as client:
        client.list_models()  # Connects.
        start = time.perf_counter()
        tokens = sum(len(delta.token_ids) for delta in client.stream(prompts, **settings))
        seconds = time.perf_counter() - start
    assert tokens == streams * new_tokens
    return seconds


def structured(bench: Bench) -> None:
    for format in FORMATS.values():  # Compiles it.
        _seconds(bench, 1, format)
    heading(
        f"Structured output, sampled, {bench.sizes.shape}: tokens a second",
        *("streams", "free", *FORMATS),
        *(f"{name} against free" for name in FORMATS),
    )
    for streams in bench.sizes.few_streams:
        rounds = [
            [_seconds(bench, streams, format) for format in ({}, *FORMATS.values())]
            for _ in range(bench.rounds)
        ]
        free, *constrained = map(list, zip(*rounds, strict=True))
        row(
            streams,
            *(
                f"{streams * bench.sizes.new_tokens / median(times):.0f}"
                for times in (free, *constrained)
            ),
            *(ratio(free, times) for times in constrained),
        )
