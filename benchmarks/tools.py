"""How much of plain chat's rate a request with tools keeps, and how often they are compiled."""

import re
import time
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import ProxyHandler, build_opener

from benchmarks.bench import Bench, prose
from benchmarks.comparison import heading, ratio, row
from tests.support.processes import SMOLLM2, free_port
from tokenloom import Client

TEMPLATE = Path(__file__).parents[1] / "examples/tools.jinja"
_PARAMETERS = {
    "id": {"type": "integer", "minimum": 1},
    "state": {"enum": ["open", "closed", "all"]},
    "labels": {"type": "array", "items": {"type": "string"}},
    "since": {"type": "string", "format": "date"},
}
# A call's text is too long to end within the limit, so a call runs as long as plain text does.
_TEXT = {"text": {"type": "string", "minLength": 2000, "description": "What to write."}}
TOOLS = [
    {
        "name": f"{verb}_{noun}",
        "description": f"{verb.title()} a {noun} in the tracker.",
        "parameters": {
            "type": "object",
            "properties": _TEXT | dict([*_PARAMETERS.items()][at : at + 2]),
            "required": ["text"],
        },
    }
    for verb in ("create", "update", "annotate", "close", "reopen")
    for at, noun in enumerate(("ticket", "page", "task", "release"))
]


def _seconds(client: Client, prompts: list[Any], tokens: int, **options: Any) -> float:
    """For each generated token. The prompts are read first, as an agent's earlier turns are."""
    client.generate(prompts, max_new_tokens=1, **options)
    start = time.perf_counter()
    made = sum(
        len(each.token_ids) for each in client.stream(prompts, max_new_tokens=tokens, **options)
    )
    return (time.perf_counter() - start) / made


def _compilations(port: int) -> dict[str, float]:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        found = re.findall(
            r"^tokenloom:grammar_compilations_total(\S*) (\S+)", page.read().decode(), re.M
        )
    return {labels: float(count) for labels, count in found}


def _compare(bench: Bench, model: str, *flags: str) -> None:
    port, tokens = free_port(), bench.sizes.new_tokens
    service = bench.serve(*flags, f"--metrics-port={port}", model=model)
    heading(
        f"{model} with {len(TOOLS)} tools, {tokens} new tokens: tokens a second",
        *("streams", "decoding", "no tools", "the same prompt, as ids", "text", "a call"),
        *("text against the same prompt", "a call against it", "text against no tools"),
    )
    with Client(service.address) as client:
        for streams in bench.sizes.few_streams[:2]:
            for decoding, sampling in (("greedy", {}), ("sampled", {"temperature": 1, "seed": 1})):
                rounds = []
                for _ in range(bench.rounds):
                    asked = (
                        f"Explain this at length: {prose(model).take(24).text}"
                        for _ in range(streams)
                    )
                    chats = [[{"role": "user", "content": each}] for each in asked]
                    ids = client.tokenize(chats, tools=TOOLS)
                    call = {"tool_choice": "required", "reasoning_budget": 0}
                    rounds.append(
                        [
                            _seconds(client, chats, tokens, **sampling),
                            _seconds(client, ids, tokens, **sampling),
                            _seconds(client, chats, tokens, tools=TOOLS, **sampling),
                            _seconds(client, chats, tokens, tools=TOOLS, **call, **sampling),
                        ]
                    )
                plain, same, text, called = times = list(map(list, zip(*rounds, strict=True)))
                rates = (f"{1 / median(each):.0f}" for each in times)
                row(
                    streams,
                    decoding,
                    *rates,
                    ratio(same, text),
                    ratio(same, called),
                    ratio(plain, text),
                )
    print(f"\nThe prompt has {len(ids[0])} tokens. Grammars compiled: {_compilations(port)}")


def tools(bench: Bench) -> None:
    _compare(bench, SMOLLM2, f"--chat-template={TEMPLATE}")


def large_tools(bench: Bench) -> None:
    _compare(bench, "HuggingFaceTB/SmolLM3-3B", "--precision=int4")
