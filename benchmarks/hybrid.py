"""A model of experts and recurrent layers: against llama.cpp on one file, and in a conversation."""

import time
from pathlib import Path

from benchmarks import event_loop, random_experts
from benchmarks.bench import Bench, folder, prose
from benchmarks.comparison import OURS, Engine, heading, row
from benchmarks.quantised import CONTEXT, LLAMA_CPP, LLAMA_CPP_PEER, speeds
from benchmarks.sizes import Sizes
from benchmarks.workload import SECOND_MODEL
from tests.support.families import TEMPLATES
from tokenloom import AsyncClient

_TURNS = 6


def _file(sizes: Sizes) -> Path:
    return random_experts.cached_gguf(folder(SECOND_MODEL), sizes.expert_layers, sizes.experts)


def experts(bench: Bench) -> None:
    """Memory holds only one of each engine, so llama.cpp has the same context for all the work."""
    file = _file(sizes := bench.sizes)
    ours = bench.serve(model=str(file), prose_of=SECOND_MODEL)
    engines: dict[str, list[Engine]] = {OURS: [ours]}
    if bench.peer_names(able=[LLAMA_CPP]):
        slots = max(sizes.precision_streams)
        engines[LLAMA_CPP] = [bench.peer(SECOND_MODEL, LLAMA_CPP_PEER, file, slots, CONTEXT)]
    speeds(
        bench, f"{file.stem}, {file.stat().st_size / 1e9:.1f} GB", engines, engines, SECOND_MODEL
    )
    print(f"\n{OURS} was ready in {ours.start_seconds:.1f} s.")


async def _converse(client: AsyncClient, sizes: Sizes) -> None:
    """Each turn reasons, and the next has an answer in its place."""

    def message(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": prose(SECOND_MODEL).take(tokens).text}

    heading(
        "A conversation in Qwen3.5's template, which drops earlier reasoning",
        *("turn", "prompt tokens", "from the cache", "first token"),
    )
    system = message("system", sizes.passage_tokens)
    chat, usages = [system], []
    for turn in (*range(1, _TURNS + 1), "another's first"):
        chat = [*(chat if isinstance(turn, int) else [system]), message("user", sizes.new_tokens)]
        start = time.perf_counter()
        deltas = client.stream(chat, max_new_tokens=sizes.new_tokens, ignore_eos=True)
        arrivals = [(time.perf_counter(), delta) async for delta in deltas]
        usages.append(usage := arrivals[-1][1].usage)
        row(turn, usage.prompt_tokens, usage.cached_tokens, f"{arrivals[0][0] - start:.2f} s")
        chat.append(message("assistant", sizes.new_tokens))
    cached = sum(usage.cached_tokens for usage in usages[:_TURNS])
    seen = sum(usage.prompt_tokens for usage in usages[: _TURNS - 1])
    answers = (_TURNS - 1) * sizes.new_tokens
    print(
        f"\nFrom the cache: {cached / seen:.1%} of the previous prompts, or "
        f"{cached / (seen + answers):.1%} of those with their answers."
    )


def hybrid_conversation(bench: Bench) -> None:
    template = f"--chat-template={TEMPLATES / 'Qwen3.5-4B.jinja'}"
    service = bench.serve(template, model=str(_file(bench.sizes)), prose_of=SECOND_MODEL)
    event_loop.run(_converse(service.client, bench.sizes))
