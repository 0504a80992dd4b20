"""A job's rows, whatever file they came from, and the copy of them that the job reads."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

PROMPT_NAMES = ("prompt", "text")
# The version of the rules by which a file becomes rows. A job keeps those that it began with,
# since other rules would give it other rows than its record's hash and its output are of.
INPUT_RULES = 2
_MOST_MODELS = 256


class BadRowError(Exception):
    """The row gets an error line, and the job goes on."""


@dataclass(frozen=True)
class Layout:
    """How to read the input. None: as the file itself shows."""

    format: str | None = None
    column: str | None = None
    id_column: str | None = None
    encoding: str = "utf-8"
    quotes: str | None = None
    ignored: tuple[str, ...] = ()
    rules: int = INPUT_RULES


def plain_name(name: str) -> str:
    """A column's or field's name without the case, spacing and invisible marks people add."""
    return "_".join(re.split(r"[\s_-]+", re.sub("[\u200b\ufeff]", "", name).strip())).casefold()


@dataclass(frozen=True)
class Row:
    line: int  # Where it starts in the input. For messages only: it is no part of the output.
    prompt: Any = None  # Text, token ids or chat messages.
    id: str | int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str = ""  # Set: why it cannot be run.


class Spool:
    """The rows on disk, so that the input may be a pipe, or change while the job runs."""

    def __init__(self, rows: Iterable[Row], file: IO[bytes], is_chat: Callable[[Row], bool]):
        self._file = file
        self.count = 0
        self.has_chats = self.has_model_defaults = False
        self.models: set[str] = set()  # That rows ask for.
        digest = hashlib.sha256()
        for row in rows:
            self.count += 1
            self.has_chats |= is_chat(row)
            self.has_model_defaults |= any(map(row.settings.get, ("url", "model_defaults")))
            if "model" in row.settings and len(self.models) < _MOST_MODELS:
                self.models.add(row.settings["model"])
            row_id = self.count if row.id is None else row.id
            # Job records hold this hash, so what goes into it can never change.
            content = [row_id, row.prompt, sorted(row.settings.items()), bool(row.problem)]
            digest.update(json.dumps(content).encode() + b"\n")
            file.write(json.dumps(vars(row) | {"id": row_id}).encode() + b"\n")
        self.sha256 = digest.hexdigest()

    def read(self) -> Iterator[tuple[int, Row, int]]:
        """Each row's number from 1, the row with its id filled in, and its size."""
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            yield number, Row(**json.loads(line)), len(line)
