"""The record, beside the output, of the job that wrote it."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenloom.cli.batch.rows import INPUT_RULES
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_files import read_json

FORMAT = "tokenloom-batch"
VERSION = 2  # Every release reads every earlier version.
AFRESH = "give another --output, or delete it to start again"
_ADDED_IN_2 = {"input_rules": 1, "date": "", "model_changes": []}  # As version 1 implies them.
_KINDS = {"task": str, "rows": int, "rows_sha256": str, "settings": dict, "model": str}
_KINDS |= {"fingerprint": str, "input_rules": int, "date": str, "model_changes": list}
_CHANGE_KINDS = {"from_row": int, "model": str, "fingerprint": str}


@dataclass(frozen=True)
class ModelChange:
    from_row: int
    model: str
    fingerprint: str


@dataclass(frozen=True)
class JobRecord:
    task: str
    rows: int
    rows_sha256: str
    settings: dict[str, Any]  # Only those that were given, so that a new flag leaves it as it is.
    model: str = ""  # These two are of the first row.
    fingerprint: str = ""
    input_rules: int = INPUT_RULES
    date: str = ""  # What chat templates read from the clock. Empty if no row is a chat.
    model_changes: tuple[ModelChange, ...] = ()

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
        if self.date and other.date and self.date != other.date:
            return f"had the date {self.date}, not {other.date}"
        return ""

    def model_at(self, row: int) -> ModelChange:
        made = [change for change in self.model_changes if change.from_row <= row]
        return made[-1] if made else ModelChange(1, self.model, self.fingerprint)

    def going_on(self, change: ModelChange) -> Self:
        """With every row from `change.from_row` on answered by its model."""
        kept = tuple(each for each in self.model_changes if each.from_row < change.from_row)
        before = dataclasses.replace(self, model_changes=kept)
        if before.model_at(change.from_row).fingerprint == change.fingerprint:
            return before
        if change.from_row == 1:
            return dataclasses.replace(before, model=change.model, fingerprint=change.fingerprint)
        return dataclasses.replace(before, model_changes=(*kept, change))


def record_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.job.json")


def load_record(output: Path) -> JobRecord:
    if not (path := record_path(output)).exists():
        raise FatalError(f"{output} is not empty and has no {path.name} beside it; {AFRESH}")
    values = read_json(path)
    if values.get("format") == FORMAT and values.get("version") not in range(1, VERSION + 1):
        raise FatalError(
            f"{path} is of version {values.get('version')}, and this release knows only up to "
            f"{VERSION}; upgrade Tokenloom to continue that job"
        )
    if values.get("version") == 1:
        values |= _ADDED_IN_2
    if (
        values.get("format") != FORMAT
        or not _has(values, _KINDS)
        or not all(_has(change, _CHANGE_KINDS) for change in values["model_changes"])
    ):
        raise FatalError(f"{path} is not a job's record, so {output} cannot be continued; {AFRESH}")
    values["model_changes"] = tuple(
        ModelChange(*(change[name] for name in _CHANGE_KINDS)) for change in values["model_changes"]
    )
    return JobRecord(**{name: values[name] for name in _KINDS})


def _has(values: object, kinds: dict[str, type]) -> bool:
    return isinstance(values, dict) and all(type(values.get(k)) is t for k, t in kinds.items())


def save_record(output: Path, record: JobRecord) -> None:
    """A crash leaves the old record or the new one. The caller holds the output's lock."""
    values = {"format": FORMAT, "version": VERSION} | dataclasses.asdict(record)
    path = record_path(output)
    draft = path.with_suffix(".new")
    try:
        with draft.open("w") as file:
            file.write(json.dumps(values, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # Or rows of a new model could outlast the note of it.
        finally:
            os.close(folder)
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
