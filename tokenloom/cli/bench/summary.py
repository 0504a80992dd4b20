"""From timings to throughput and percentiles."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenloom.cli.bench.load import Timing
from tokenloom.cli.tables import table

_PERCENTILES = (50, 90, 95, 99)
_LATENCIES = {
    "time_to_first_token_ms": "First token",
    "inter_token_latency_ms": "Between tokens",
    "e2e_request_latency_ms": "Whole request",
}


def spread(seconds: list[float]) -> dict[str, float] | None:
    """In milliseconds. A percentile is the least value that so many in a hundred do not exceed."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    values = {"mean": math.fsum(ordered) / len(ordered)}
    values |= {f"p{p}": ordered[math.ceil(len(ordered) * p / 100) - 1] for p in _PERCENTILES}
    return {name: round(value * 1000, 2) for name, value in (values | {"max": ordered[-1]}).items()}


def summarise(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    """Failed requests count only as failures."""
    good = [timing for timing in timings if not timing.error]
    usages = [timing.usage for timing in good if timing.usage]
    prompt = sum(usage.prompt_tokens for usage in usages)
    generated = sum(usage.generated_tokens for usage in usages)
    return {
        "completed": len(good),
        "failed": dict(Counter(timing.error.code.name for timing in timings if timing.error)),
        "seconds": round(seconds, 3),
        "prompt_tokens": prompt,
        "cached_tokens": sum(usage.cached_tokens for usage in usages),
        "generated_tokens": generated,
        "requests_per_second": round(len(good) / seconds, 2),
        "prompt_tokens_per_second": round(prompt / seconds, 1),
        "generated_tokens_per_second": round(generated / seconds, 1),
        "time_to_first_token_ms": spread([timing.first_token for timing in good]),
        "inter_token_latency_ms": spread([gap for timing in good for gap in timing.gaps]),
        "e2e_request_latency_ms": spread([timing.whole for timing in good]),
    }


def describe(summary: dict[str, Any]) -> str:
    failed = "".join(f", {count} failed with {code}" for code, count in summary["failed"].items())
    text = (
        "{completed} requests completed in {seconds:.1f} s{failures}\n"
        "{requests_per_second} requests, {generated_tokens_per_second} generated tokens and "
        "{prompt_tokens_per_second} prompt tokens a second\n"
    ).format(**summary, failures=failed)
    spreads = {title: summary[name] for name, title in _LATENCIES.items() if summary[name]}
    if not spreads:
        return text
    rows = [(title, *(f"{ms:.1f}" for ms in each.values())) for title, each in spreads.items()]
    return f"{text}\n{table(('Milliseconds', *next(iter(spreads.values()))), rows)}"
