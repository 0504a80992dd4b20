"""A fingerprint as callers see it: the workers' own, and the time if a chat template read it."""

from datetime import UTC, datetime

from tokenloom.runtime.errors import invalid, quoted


def split(fingerprint: str) -> tuple[str, str]:
    """The workers' part and the time, either of which may be empty."""
    workers, dated, time = fingerprint.partition("@")
    try:
        if dated and (len(time) > 32 or datetime.fromisoformat(time).tzinfo):
            raise ValueError
    except ValueError:
        raise invalid(
            f"fingerprint {quoted(fingerprint)} must have a UTC date or time after its @, "
            "such as 2026-01-31 or 2026-01-31T23:59:00"
        ) from None
    return workers, time


def join(workers: str, time: str) -> str:
    return f"{workers}@{time}" if time else workers


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S")
