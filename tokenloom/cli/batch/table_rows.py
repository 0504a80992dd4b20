"""CSV and TSV as spreadsheets save them. The header is found by the prompt column's name."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from tokenloom.cli import reporting
from tokenloom.cli.batch.json_rows import read_value
from tokenloom.cli.batch.rows import PROMPT_NAMES, BadRowError, Layout, Row, plain_name
from tokenloom.cli.batch.setting_names import SettingNames
from tokenloom.cli.batch.table_quotes import ONE_COLUMN, Lines, Shape, read_records
from tokenloom.cli.text_input import MAX_LINE_CHARACTERS
from tokenloom.runtime.errors import FatalError, quoted
from tokenloom.v1.generation_pb2 import GenerateRequest

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50  # How far down the header may be.
_TEXTS = ("regex", "json_schema", "context", "cache_salt", "prefill", "stop")
_FRACTIONS = {
    field.name
    for field in GenerateRequest.DESCRIPTOR.fields
    if field.type == FieldDescriptor.TYPE_FLOAT
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?")
# Tables export a column of integers that has gaps as 8.0. But 8.000 may be eight thousand.
_WHOLE = re.compile(r"([+-]?\d{1,20})([.,]00?)?")


@dataclass(frozen=True)
class _Header:
    at: int  # Among the lines that are not blank.
    line: int
    delimiter: str
    cells: list[str]
    prompt_name: str


def table_rows(lines: Lines, name: str, layout: Layout, known: SettingNames) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    top = list(islice(lines, _HEADER_LINES))
    header = _find_header([each for each in top if each[1].strip()], name, layout.column)
    names = [plain_name(cell) for cell in header.cells]
    prompt_at = _column(names, header.prompt_name, name)
    id_name = plain_name(layout.id_column or "id")
    id_at = _column(names, id_name, name) if layout.id_column or id_name in names else None
    others = [each for at, each in enumerate(names) if at not in (prompt_at, id_at)]
    settings_at = {each: _column(names, each, name) for each in known.of_table(others, name)}
    # A header written "id, prompt" shows that the space belongs to the delimiter.
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    shape = Shape(header.delimiter, spaced, len(names), prompt_at)

    body = chain((each for each in top if each[0] > header.line), lines)
    for line, cells in read_records(body, name, shape, layout):
        if cells is None:
            yield Row(line, problem="a quote is not closed, or has text after it; double it")
            continue
        cells += [""] * (len(names) - len(cells))
        repeats_header = len(names) > 1 and list(map(plain_name, cells)) == names
        if repeats_header or not "".join(cells).strip():
            continue
        row_id = None if id_at is None else cells[id_at].strip() or None
        try:
            if "".join(cells[len(names) :]).strip() or (
                layout.rules > 1 and _splits_a_sentence(cells, names, shape)
            ):
                raise BadRowError(
                    f"the row has {len(cells)} cells and the header {_filled(names)}; "
                    "quote text that holds the delimiter"
                )
            if not cells[prompt_at].strip():
                raise BadRowError("the prompt's cell is empty")
            values = {each: read_cell(each, cells[at]) for each, at in settings_at.items()}
            row = Row(line, cells[prompt_at], row_id, known.of_row(values, among_data=True))
        except BadRowError as error:
            row = Row(line, id=row_id, problem=str(error))
        yield row


def _splits_a_sentence(cells: list[str], names: list[str], shape: Shape) -> bool:
    """As in `1,Hello, world,`, where empty cells hide that the row has one too many."""
    after = shape.prompt_at + 1
    goes_on = after < len(cells) and cells[after].startswith(" ") and cells[after].strip()
    return bool(goes_on) and (len(cells) > len(names) or not names[after])


def looks_like_header(line: str) -> bool:
    """A sentence may well begin with "Text,", so that name counts only alone or with an id."""
    if header := _as_header(0, 0, line, "text"):
        names = set(map(plain_name, header.cells))
        if names == {"text"} or "id" in names:
            return True
    return _as_header(0, 0, line, "prompt") is not None


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter), [])
    return [cell.replace('"', "") for cell in cells]  # After a space, quotes are kept as text.


def _as_header(at: int, line: int, text: str, prompt_name: str) -> _Header | None:
    splits = {each: _split(text, each) for each in (ONE_COLUMN, *_DELIMITERS)}
    found = [each for each, cells in splits.items() if prompt_name in map(plain_name, cells)]
    if not found:
        return None
    delimiter = max(found, key=lambda each: len(splits[each]))
    return _Header(at, line, delimiter, splits[delimiter], prompt_name)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_value(header: _Header, rivals: list[list[str]], found: list[_Header]) -> bool:
    """Whether the name is rather a cell of a row, such as a kind, under lines just as full."""
    names = {plain_name(cell) for cells in rivals if len(cells) > 1 for cell in cells}
    rows = {tuple(map(plain_name, each.cells)) for each in found}
    return header.prompt_name == "text" or bool(names & {"text", "id"}) or len(rows) > 1


def _find_header(top: Sequence[tuple[int, str]], name: str, column: str | None) -> _Header:
    for wanted in [plain_name(column)] if column else PROMPT_NAMES:
        found = [h for at, each in enumerate(top) if (h := _as_header(at, *each, wanted))]
        if not found:
            continue
        header, below = found[0], found[1:2]
        if _filled(header.cells) == 1 and below and below[0].at == header.at + 1:
            header = max(header, below[0], key=lambda each: _filled(each.cells))  # Under a title.
        above = [_split(text, header.delimiter) for _, text in top[: header.at]]
        rivals = [cells for cells in above if _filled(cells) >= _filled(header.cells)]
        if column or not (rivals and _is_value(header, rivals, found)):
            if rivals:  # They could be rows as well as titles.
                warning = f"{name} has its header on line {header.line}; what is above is not run"
                reporting.current().log(logging.WARNING, warning)
            return header
    widest = max((_split(text, d) for _, text in top[:5] for d in _DELIMITERS), key=_filled)
    raise FatalError(
        f"{name} has no column named {column or 'prompt'!r}; its header seems to be "
        f"{quoted(', '.join(widest))}. Choose a column with --column, or use --format text if "
        "each line is a prompt"
    )


def _column(names: list[str], wanted: str, name: str) -> int:
    if (count := names.count(wanted)) != 1:
        raise FatalError(
            f"{name} has {count or 'no'} columns named {wanted!r}; its header is "
            f"{quoted(', '.join(names))}"
        )
    return names.index(wanted)


def read_cell(name: str, cell: str) -> Any:
    """None if it is empty."""
    if name in _TEXTS and not (name == "stop" and cell.startswith('["')):
        return cell or None
    word = cell.strip().lower()
    if word in ("", "true", "false"):
        return {"true": True, "false": False}.get(word)
    if whole := _WHOLE.fullmatch(word):
        return int(whole[1])
    if name in _FRACTIONS and _NUMBER.fullmatch(word):
        return float(word.replace(",", "."))
    if word.startswith(("[", "{")):
        try:
            return read_value(cell)
        except BadRowError as error:
            raise BadRowError(str(error).replace("the line", f"the cell of {name}")) from None
    wanted = "a number" if name in _FRACTIONS else "a whole number in digits, true, false or JSON"
    raise BadRowError(
        f"{name} is {quoted(cell)}, which is not {wanted}; correct it, or give --ignore {name} if "
        "the column is not a setting"
    )
