"""CSV and TSV as spreadsheets save them. The header is found by the prompt column's name."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from tokenloom.cli.batch.rows import PROMPT_NAMES, Row, plain_name
from tokenloom.cli.text_input import MAX_LINE_CHARACTERS
from tokenloom.runtime.errors import FatalError, quoted

Lines = Iterator[tuple[int, str]]

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\0"  # No input has it, so a prompt's commas need no quotes.
_HEADER_LINES = 50  # How far down the header may be.


@dataclass(frozen=True)
class _Header:
    at: int  # Among the lines that are not blank.
    line: int
    delimiter: str
    cells: list[str]
    prompt_name: str


def table_rows(lines: Lines, name: str, column: str | None, id_column: str | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    top = list(islice(lines, _HEADER_LINES))
    header = _find_header([each for each in top if each[1].strip()], name, column)
    names = [plain_name(cell) for cell in header.cells]
    prompt_at = _column(names, header.prompt_name, name)
    id_name = plain_name(id_column or "id")
    id_at = _column(names, id_name, name) if id_column or id_name in names else None
    # A header written "id, prompt" shows that the space belongs to the delimiter.
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])

    body = chain((each for each in top if each[0] > header.line), lines)
    for line, cells in _records(body, header.delimiter, spaced):
        if cells is None:
            yield Row(line, problem="a quote is not closed, or has text after it; double it")
            continue
        cells += [""] * (len(names) - len(cells))
        repeats_header = len(names) > 1 and list(map(plain_name, cells)) == names
        if repeats_header or not "".join(cells).strip():
            continue
        row_id = None if id_at is None else cells[id_at].strip() or None
        if "".join(cells[len(names) :]).strip():
            problem = f"the row has {len(cells)} cells and the header {len(names)}"
            yield Row(line, id=row_id, problem=f"{problem}; quote text that holds the delimiter")
        elif not cells[prompt_at].strip():
            yield Row(line, id=row_id, problem="the prompt's cell is empty")
        else:
            yield Row(line, cells[prompt_at], row_id)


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
    splits = {each: _split(text, each) for each in (_ONE_COLUMN, *_DELIMITERS)}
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


def _records(lines: Lines, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str] | None]]:
    """A stray quote costs its own line, whose cells are None, and not those that it swallowed."""
    taken: list[tuple[int, str]] = []
    returned: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        while line := returned.popleft() if returned else next(lines, None):
            taken.append(line)
            yield line[1] + "\n"

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            cells = next(reader, None)
            if cells is None:
                return
        except csv.Error:
            returned.extendleft(reversed(taken[1:]))
            # Such files are often written with no quoting at all.
            cells = taken[0][1].split(delimiter) if delimiter in ("\t", _ONE_COLUMN) else None
        yield taken[0][0], cells
