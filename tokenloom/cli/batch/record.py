"""The record, beside the output, of the job that wrote it."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime.checkpoint import read_json
from tokenloom.runtime.errors import FatalError

FORMAT = "tokenloom-batch"
VERSION = 1  # Of the record and of the output's lines. Every release reads every earlier version.
AFRESH = "give another --output, or delete it to start again"


@dataclass(frozen=True)
class JobRecord:
    task: str
    rows: int
    rows_sha256: str
    settings: dict[str, Any]  # Only those that were given, so that a new flag leaves it as it is.
    model: str = ""
    fingerprint: str = ""

    def difference(self, other: "JobRecord") -> str:
        """How the job of this record differs from another, besides its model."""
        if self.task != other.task:
            return f"was to {self.task}, not to {other.task}"
        if self.rows_sha256 != other.rows_sha256:
            counts = f" ({self.rows} rows, not {other.rows})" if self.rows != other.rows else ""
            return f"had other input{counts}"
        for name in sorted(self.settings.keys() | other.settings.keys()):
            if self.settings.get(name) != other.settings.get(name):
                then, now = (json.dumps(each.settings.get(name)) for each in (self, other))
                return f"had other settings: {name} was {then}, not {now}".replace("null", "unset")
        return ""


def record_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job.json")


def load_record(output: Path) -> JobRecord:
    if not (path := record_path(output)).exists():
        raise FatalError(f"{output} is not empty and has no {path.name} beside it; {AFRESH}")
    values = read_json(path)
    if values.get("format") == FORMAT and values.get("version") != VERSION:
        raise FatalError(
            f"{path} is of version {values.get('version')}, and this release knows only up to "
            f"{VERSION}; upgrade Tokenloom to continue that job"
        )
    kinds = {"task": str, "rows": int, "rows_sha256": str, "settings": dict}
    kinds |= {"model": str, "fingerprint": str}
    if values.get("format") != FORMAT or any(
        type(values.get(k)) is not t for k, t in kinds.items()
    ):
        raise FatalError(f"{path} is not a job's record, so {output} cannot be continued; {AFRESH}")
    return JobRecord(**{name: values[name] for name in kinds})


def save_record(output: Path, record: JobRecord) -> None:
    """Only while the output is empty, when a record cut short by a crash would not be read."""
    values = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(record)
    with record_path(output).open("w") as file:
        file.write(json.dumps(values, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
