"""Our speed beside `transformers.generate` and the limit that memory bandwidth sets."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.comparison import heading, row
from benchmarks.gpu.subject import Subject
from tests.support.rows import drain, greedy
from tokenloom import Client
from tokenloom_model.cache.pool import BLOCK_SIZE


def seconds(work: Callable[[Any], object], make_job: Callable[[], Any], rounds: int) -> float:
    """The median, after a round to warm up. `work` must wait for its result."""
    times = []
    for _ in range(rounds + 1):
        job, start = make_job(), time.perf_counter()
        work(job)
        times.append(time.perf_counter() - start)
    return median(times[1:])


def bandwidth(device: str) -> float:
    """Bytes a second that a large copy reads and writes."""
    source, target = torch.zeros(
        2, 1 << (30 if device == "cuda" else 16), dtype=torch.uint8, device=device
    )

    def copy(count: int) -> None:
        for _ in range(count):
            target.copy_(source)
        target[0].item()

    return 20 * 2 * source.nbytes / seconds(copy, lambda: 20, 3)


def product_rate(device: str, dtype: torch.dtype) -> float:
    """Floating-point operations a second in a large product of matrices."""
    size = 8192 if device == "cuda" else 16
    a, b, out = torch.randn(3, size, size, dtype=dtype, device=device)

    def multiply(count: int) -> None:
        for _ in range(count):
            torch.mm(a, b, out=out)
        out[0, 0].item()

    return 20 * 2 * size**3 / seconds(multiply, lambda: 20, 3)


def compare(name: str, subject: Subject, cublas: Subject, client: Client, rounds: int) -> None:
    scale, peer = subject.scale, subject.peer(AutoModelForCausalLM)
    prompt_tokens, new_tokens = scale.timed_tokens
    peer.generation_config.eos_token_id = None

    def through_transformers(prompts: list[list[int]]) -> None:
        ids = torch.tensor(prompts, device=scale.device)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
        out = peer.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
        assert len(out[0]) == prompt_tokens + new_tokens

    def through_gateway(prompts: list[list[int]]) -> None:
        served = client.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True)
        assert all(len(each.token_ids) == new_tokens for each in served)

    def in_process(each: Subject) -> Callable[[list[list[int]]], object]:
        return lambda prompts: drain(each.engine(), *(greedy(p, new_tokens) for p in prompts))

    ways = {
        "Tokenloom": through_gateway,
        "its engine alone": in_process(subject),
        "with --cublas": in_process(cublas),
        "transformers": through_transformers,
    }
    speed = bandwidth(scale.device)
    row_bytes = subject.model.block_bytes / BLOCK_SIZE * (prompt_tokens + new_tokens / 2)
    heading(
        f"{name}, {subject.settings.precision}, {prompt_tokens} + {new_tokens} tokens: generated "
        f"tokens a second. The limit reads all it needs once a step at {speed / 1e9:.0f} GB/s.",
        *("rows", *ways, "limit", "against transformers", "of the limit", "against one row"),
        "of --cublas",
    )
    one_row = 0.0
    for rows in scale.rows:

        def job(rows: int = rows) -> list[list[int]]:
            return [subject.prompt(prompt_tokens) for _ in range(rows)]

        rates = [rows * new_tokens / seconds(way, job, rounds) for way in ways.values()]
        limit = rows * speed / (subject.model.weight_bytes + rows * row_bytes)
        ours, one_row = rates[0], one_row or rates[0]
        row(
            rows,
            *(f"{rate:.0f}" for rate in (*rates, limit)),
            *(f"{ours / rates[-1]:.1f}x", f"{ours / limit:.0%}", f"{ours / one_row:.1f}x"),
            f"{rates[1] / rates[2]:.0%}",
        )
    print()
