"""Tells what kind of file the input is, and reads its rows."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile
from pathlib import PurePath
from typing import BinaryIO

from tokenloom.cli.batch.json_rows import json_rows, looks_like_row
from tokenloom.cli.batch.rows import Layout, Row
from tokenloom.cli.batch.setting_names import SettingNames
from tokenloom.cli.batch.table_rows import looks_like_header, table_rows
from tokenloom.cli.text_input import read_lines
from tokenloom.runtime.errors import FatalError

FORMATS = ("text", "jsonl", "csv", "tsv")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_SUFFIXES |= {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip", ".zst")


def read_rows(
    file: BinaryIO, name: str, layout: Layout, settings: Collection[str]
) -> Iterator[Row]:
    """`settings` are those that a row may carry. Raises if no row at all could be run."""
    first_bad, any_good, any_id = None, False, False
    for row in _rows(file, name, layout, settings):
        any_good |= not row.problem
        any_id |= row.id is not None
        first_bad = first_bad or (row if row.problem else None)
        yield row
    if not any_good:
        cause = f"; line {first_bad.line}: {first_bad.problem}" if first_bad else ""
        raise FatalError(f"{name} has no row to run{cause}")
    if layout.id_column and not any_id:
        raise FatalError(f"no row of {name} has {layout.id_column!r}; correct --id-column")


def _rows(file: BinaryIO, name: str, layout: Layout, settings: Collection[str]) -> Iterator[Row]:
    suffix = PurePath(name).suffix.lower()
    if suffix in _NOT_TEXT and not layout.format:
        raise FatalError(f"{name} is not a text file; unpack it, or save it as CSV or JSON Lines")
    # Files that were joined end to end have a byte-order mark where each began.
    stripped = (line.removeprefix("\ufeff") for line in read_lines(file, name, layout.encoding))
    rest = dropwhile(lambda each: not each[1].strip(), enumerate(stripped, 1))
    if (first := next(rest, None)) is None:
        return iter(())
    lines = chain([first], rest)
    kind = layout.format or _SUFFIXES.get(suffix) or _guess(first[1], name, layout)
    if kind == "jsonl":
        if first[1].strip() == "{" or first[1].lstrip().startswith("["):
            raise FatalError(
                f"{name} is one JSON value, not JSON Lines; put an object on each line, "
                "as `jq -c '.[]'` does for a list"
            )
        return json_rows(lines, layout, SettingNames(settings, layout))
    if kind != "text":
        return table_rows(lines, name, layout, SettingNames(settings, layout))
    if layout.column or layout.id_column:
        raise FatalError("plain text has no columns; remove --column and --id-column")
    return (Row(number, line) for number, line in lines if line.strip())


def _guess(first_line: str, name: str, layout: Layout) -> str:
    if layout.column or layout.id_column:
        return "jsonl" if first_line.lstrip().startswith("{") else "csv"
    if looks_like_row(first_line):
        return "jsonl"
    if re.match(r'\s*\{\s*"', first_line):
        what, kind = "a row of JSON Lines", "jsonl"
    elif looks_like_header(first_line):
        what, kind = "a table's header", "csv"
    else:
        return "text"
    raise FatalError(
        f"the first line of {name} may be {what} or a prompt; "
        f"say which with --format {kind} or --format text"
    )
