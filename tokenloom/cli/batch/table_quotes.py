"""Splits a table's lines into records, and finds the quotes that would merge rows or cells.

A spreadsheet quotes a cell that holds a line break. A script that joins cells with tabs quotes
nothing, so a text that begins with a quote seems to run on until another ends with one.
"""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom.cli import reporting
from tokenloom.cli.batch.rows import Layout
from tokenloom.runtime.errors import FatalError

Lines = Iterator[tuple[int, str]]
Record = tuple[int, list[str] | None]  # Its first line, and its cells if they can be told apart.

QUOTES = ("csv", "text")
ONE_COLUMN = "\0"  # No input has it, so a prompt's commas need no quotes.
_OFTEN_UNQUOTED = ("\t", ONE_COLUMN)
_CHOICE = "--quotes text reads every quote as text, and --quotes csv as a spreadsheet does"


@dataclass(frozen=True)
class Shape:
    delimiter: str
    spaced: bool  # A space follows each delimiter.
    columns: int
    prompt_at: int

    def split(self, text: str) -> list[str]:
        """With no regard for quotes."""
        first, *rest = text.split(self.delimiter)
        return [first, *(cell.lstrip(" ") if self.spaced else cell for cell in rest)]


def read_records(lines: Lines, name: str, shape: Shape, layout: Layout) -> Iterator[Record]:
    if layout.quotes == "text":
        yield from ((number, shape.split(text)) for number, text in lines)
        return
    doubts, first_doubt = 0, ""
    likely_merge = unquoted = False
    for taken, cells, well_formed in _parse(lines, shape):
        texts = [text for _, text in taken]
        unquoted |= not well_formed or _has_bare_quote(texts, cells or [])
        if not layout.quotes and cells and (rows := _as_unquoted(texts, cells, shape)):
            doubled = any('"' in cell for cell in cells)  # As only a CSV writer would.
            alike = not doubled and _are_alike(rows, shape)
            if not doubts or (alike and not likely_merge):
                first_doubt = _describe(taken, name)
            doubts, likely_merge = doubts + 1, likely_merge or alike
        if doubts and (likely_merge or unquoted) and layout.rules > 1:
            raise FatalError(f"{first_doubt}; say which is meant: {_CHOICE}")
        yield taken[0][0], cells
    if doubts:
        others = f", and {doubts - 1:,} more like it" if doubts > 1 else ""
        warning = f"{first_doubt}; it is read as one cell{others}. {_CHOICE}"
        reporting.current().log(logging.WARNING, warning)


def _parse(
    lines: Lines, shape: Shape
) -> Iterator[tuple[list[tuple[int, str]], list[str] | None, bool]]:
    """Each record's lines, its cells, and whether it is valid CSV.

    A quote that is never closed costs its own line, and not those that it swallowed.
    """
    taken: list[tuple[int, str]] = []
    returned: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        while line := returned.popleft() if returned else next(lines, None):
            taken.append(line)
            yield line[1] + "\n"

    while True:
        taken.clear()
        reader = csv.reader(
            feed(), delimiter=shape.delimiter, skipinitialspace=shape.spaced, strict=True
        )
        try:
            cells = next(reader, None)
        except csv.Error:
            returned.extendleft(reversed(taken[1:]))
            plain = shape.delimiter in _OFTEN_UNQUOTED
            yield taken[:1], taken[0][1].split(shape.delimiter) if plain else None, False
        else:
            if cells is None:
                return
            yield taken[:], cells, True


def _has_bare_quote(texts: list[str], cells: list[str]) -> bool:
    """A CSV writer doubles every quote of a cell's text."""
    quotes = sum(cell.count('"') for cell in cells)
    return quotes > 0 and sum(text.count('""') for text in texts) < quotes


def _as_unquoted(texts: list[str], cells: list[str], shape: Shape) -> list[list[str]]:
    """The rows that a record would be if its quotes were text, if it could as well be those."""
    swallows_tab = shape.delimiter == "\t" and any("\t" in cell for cell in cells)
    if len(texts) == 1 and not (swallows_tab and len(cells) < shape.columns):
        return []
    rows = [shape.split(text) for text in texts if text.strip()]
    # Only one end need be as wide as the header, since some writers leave out empty last cells.
    fit = max(len(rows[0]), len(rows[-1])) >= shape.columns
    if not fit or any(len(row) <= shape.prompt_at for row in rows):
        return []
    if shape.delimiter not in _OFTEN_UNQUOTED and all(_is_prose(row) for row in rows[1:]):
        return []
    return rows if len(texts) > 1 or len(rows[0]) == shape.columns else []


def _is_prose(row: list[str]) -> bool:
    return not row[0].isdigit() and all(not cell or cell.startswith(" ") for cell in row[1:])


def _are_alike(rows: list[list[str]], shape: Shape) -> bool:
    """Whether the lines agree in the kind of each cell but the prompt, as ids and labels do."""

    def kind(cell: str) -> tuple[bool, ...]:
        return bool(cell.strip()), bool(re.search(r"\d", cell)), '"' in cell, " " in cell.strip()

    kinds = [[kind(cell) for at, cell in enumerate(row) if at != shape.prompt_at] for row in rows]
    full = all(len(row) == shape.columns for row in rows)
    alike = shape.delimiter == "\t" or all(each == kinds[0] for each in kinds)  # Text has no tabs.
    return full and shape.columns > 1 and alike


def _describe(taken: list[tuple[int, str]], name: str) -> str:
    first, last = taken[0][0], taken[-1][0]
    opening = f"a quote on line {first} of {name} opens a cell that"
    if first == last:
        return f"{opening} holds a tab, which may as well end the cell"
    return f"{opening} runs to line {last}, though each of those lines may as well be a row"
