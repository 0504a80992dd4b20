"""A fingerprint as callers see it: WORKERS, then +DEFAULTS and @TIME if they had a part."""

import hashlib
from datetime import UTC, datetime
from typing import NamedTuple

from tokenloom.runtime.errors import invalid, quoted
from tokenloom.v1.worker_pb2 import SamplingDefaults


class Parts(NamedTuple):
    """Any of them may be empty."""

    workers: str
    defaults: str
    time: str

    def __str__(self) -> str:
        return "@".join(filter(None, ("+".join(filter(None, self[:2])), self.time)))


def of_defaults(defaults: SamplingDefaults) -> str:
    """Empty if the checkpoint recommends nothing."""
    stated = defaults.SerializeToString(deterministic=True)
    return hashlib.sha256(stated).hexdigest()[:8] if stated else ""


def split(fingerprint: str) -> Parts:
    model, dated, time = fingerprint.partition("@")
    try:
        if dated and (len(time) > 32 or datetime.fromisoformat(time).tzinfo):
            raise ValueError
    except ValueError:
        raise invalid(
            f"fingerprint {quoted(fingerprint)} must have a UTC date or time after its @, "
            "such as 2026-01-31 or 2026-01-31T23:59:00"
        ) from None
    workers, _, defaults = model.partition("+")
    return Parts(workers, defaults, time)


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S")
