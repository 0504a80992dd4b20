import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.cli.batch.test_reading import read
from tokenloom.runtime.errors import FatalError

TEXTS = ['"It was night', "Two", 'She said "hi"', '"Whole"', '"Open', "Six", 'He is 6 ft 2"', "End"]


def joined(texts, delimiter, header=("id", "prompt"), row=lambda at, text: (str(at), text)):
    """As a script writes a table, with no quoting."""
    rows = [header, *(row(at, text) for at, text in enumerate(texts, 1))]
    return "".join(delimiter.join(cells) + "\n" for cells in rows)


@pytest.mark.parametrize(
    ("texts", "table", "line"),
    [
        (TEXTS, joined(TEXTS, "\t"), 6),
        (TEXTS, joined(TEXTS, "\t", ["prompt"], lambda at, text: [text]), 6),
        *((TEXTS[4:], joined(TEXTS[4:], each), 2) for each in "\t,;|"),
        (TEXTS[4:], joined(TEXTS[4:], "\t", ["text", "label"], lambda at, t: [t, "ab"[at % 2]]), 2),
        (TEXTS[4:], joined(TEXTS[4:], "\t", row=lambda at, t: [["a b", "c2", "d"][at % 3], t]), 2),
    ],
)
def test_a_quote_that_may_merge_rows_is_refused_by_its_line(texts, table, line):
    cause = f"a quote on line {line} of a.csv opens a cell that runs to line {line + 2}.*--quotes"
    with pytest.raises(FatalError, match=cause):
        read("a.csv", table)
    assert [row.prompt for row in read("a.csv", table, quotes="text")] == texts
    assert len(read("a.csv", table, quotes="csv")) == len(texts) - 2


def test_a_quote_that_may_merge_cells_is_refused_by_its_line():
    table = 'prompt\tlabel\n"Open\t6 ft 2"\n'
    with pytest.raises(FatalError, match=r"a quote on line 2 .* holds a tab"):
        read("a.tsv", table)
    assert [row.prompt for row in read("a.tsv", table, quotes="text")] == ['"Open']


def test_one_column_with_a_cell_of_several_lines_is_read_and_says_so(capsys):
    assert [row.prompt for row in read("a.csv", 'prompt\n"a\nb"\nc\n')] == ["a\nb", "c"]
    assert "a quote on line 2 of a.csv opens a cell that runs to line 3" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_spreadsheets_cells_of_several_lines_need_no_word(capsys, delimiter):
    prompts = ["Dear Ann,\nWell, hello; and so on", "Q: Why?\nA:", 'Say "a"\nor "b"', "a\n\nb, c"]
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows(
        [("id", "prompt"), *enumerate(prompts)]
    )
    assert [row.prompt for row in read("a.csv", file.getvalue())] == prompts
    assert capsys.readouterr().err == ""


@settings(max_examples=500, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text('a"', min_size=1, max_size=3), min_size=1, max_size=6),
    st.sampled_from(",\t"),
)
def test_rows_written_without_quoting_never_merge_unremarked(capsys, texts, delimiter):
    table = joined([*texts, "end"], delimiter)
    capsys.readouterr()
    try:
        said, count = "", len(read("a.csv", table))
    except FatalError as error:
        said, count = str(error), 0
    assert count == len(texts) + 1 or "a quote on line" in said + capsys.readouterr().err
