import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.cli import text_input
from tokenloom.cli.batch.input_file import read_rows
from tokenloom.cli.batch.rows import Layout
from tokenloom.cli.batch.tasks import Generate
from tokenloom.runtime.errors import FatalError

TABLE = 'id,prompt\n007, the cat \nb,"naïve, ""café""\nat; 日本"\n'
TABLE_ROWS = [("007", " the cat "), ("b", 'naïve, "café"\nat; 日本')]


def read(name, data, **layout):
    file = io.BytesIO(data if isinstance(data, bytes) else data.encode())
    return list(read_rows(file, name, Layout(**layout), Generate.row_settings))


def pairs(*arguments, **layout):
    return [(row.id, row.problem or row.prompt) for row in read(*arguments, **layout)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "\n a \n\n \t\nb\u2028é", [(None, " a "), (None, "b\u2028é")]),
        ("a.jsonl", '\n{"Prompt": " é", "id": 4.0}\n\n"b"\n', [(4, " é"), (None, "b")]),
        ("A.CSV", TABLE, TABLE_ROWS),
    ],
)
def test_every_encoding_and_line_ending_gives_the_same_rows(
    monkeypatch, name, text, expected, encoding, newline
):
    monkeypatch.setattr(text_input, "_PIECE_BYTES", 5)  # Splits characters and line endings.
    assert pairs(name, text.replace("\n", newline).encode(encoding)) == expected


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace("id,prompt", " ID ,Prompt\u00a0"),
        f"Prompts, March\n\n{TABLE}",
        f"Prompt\n{TABLE}",
        f"Exported by,me\n,\n{TABLE},\n\n",
        f"{TABLE}\ufeffid,prompt\n",
        'id\tprompt\n007\t the cat \n   \nb\t"naïve, ""café""\nat; 日本"\n',
        'sep=;\nid;prompt;;\n007; the cat ;;\nb;"naïve, ""café""\nat; 日本"\n',
        'note\ttext\tid\n\t the cat \t007\nx\t"naïve, ""café""\nat; 日本"\tb\n',
        '"id", "prompt"\n"007", " the cat "\nb, "naïve, ""café""\nat; 日本"\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_rows(text):
    assert pairs("a.csv", text) == TABLE_ROWS


@given(
    st.lists(st.text('a,;\t|" \n', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
def test_whatever_a_csv_writer_wrote_is_read_back(prompts, delimiter, with_ids):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter)
    writer.writerows(
        ["id" if at == 0 else at, cell][not with_ids :]
        for at, cell in enumerate(["prompt", *prompts])
    )
    assert [row.prompt for row in read("a.csv", file.getvalue())] == prompts


def test_a_cell_that_says_prompt_is_not_the_header():
    assert pairs("a.csv", "n,kind,text\n1,prompt,a\n2,reply,b\n") == [(None, "a"), (None, "b")]


def test_an_id_field_that_no_row_has_is_refused():
    rows = '{"q": "a"}\n{"q": "b", "key": "k"}\n'
    assert pairs("a.jsonl", rows, column="q", id_column="key") == [(None, "a"), ("k", "b")]
    with pytest.raises(FatalError, match="has 'kye'; correct --id-column"):
        read("a.jsonl", rows, column="q", id_column="kye")


@pytest.mark.parametrize("line", ["Text, call or write?", "{name} is", "A prompt, please"])
def test_a_sentence_on_the_first_line_is_a_prompt(line):
    assert pairs("-", line) == [(None, line)]


def test_one_column_and_tabs_need_no_quotes():
    assert pairs("a.csv", 'prompt\nyes, no; maybe\n"Hi," she said\n') == [
        (None, "yes, no; maybe"),
        (None, '"Hi," she said'),
    ]
    assert pairs("a.tsv", 'key\tQ 1\n1\t"Hi\n2\tb\n', column="q 1", id_column="key") == [
        ("1", '"Hi'),
        ("2", "b"),
    ]


def test_a_bad_row_of_a_table_costs_only_itself():
    rows = read("a.csv", 'id,prompt\n1,"open\n2,fine\n3,a,b\n4,\n5,"fine"\n')
    assert [(row.line, row.prompt) for row in rows if not row.problem] == [(3, "fine"), (6, "fine")]
    causes = ["quote is not closed", "3 cells and the header 2", "cell is empty"]
    problems = [row.problem for row in rows if row.problem]
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "not JSON"),
        ('{"prompt": "a", "colour": 3}', "'colour' is not a setting"),
        ('{"prompt": "a", "max_token": 3}', "'max_token' is not a setting, though max_tokens is"),
        ('{"prompt": "a", "max_tokens": 3, "max_new_tokens": 4}', "and max_new_tokens differ"),
        ('{"prompt": "a", "logit_bias": {"cat": 1}}', "logit_bias must be an object of token ids"),
        ('{"prompt": "a", "logit_bias": {"7": 1, "07": 2}}', "a token id twice"),
        ('{"prompt": "a", "model": "other"}', "'model' is not a setting"),
        ('{"prompt": "a", "Prompt": "b"}', "given twice"),
        ('{"prompt": "a", "text": "b"}', "both prompt and text"),
        ('{"prompt": ["a", "b"]}', "must be text, a list of token ids"),
        ('{"token_ids": "[1, 2]"}', "token_ids must be a list"),
        ('{"messages": "[]"}', "messages must be a list"),
        ('{"prompt": "a", "id": [1]}', "id must be"),
        ('{"prompt": "a", "top_p": NaN}', "NaN"),
        ('{"prompt": "a", "template_args": 1}', "template_args"),
        ('{"prompt": "\\ud800"}', "half a character"),
        ('{"prompt": ' + "[" * 5000, "too deep"),
        ("7", "must be an object"),
    ],
)
def test_a_bad_line_of_json_costs_only_itself(line, cause):
    good, bad = read("a.jsonl", f'{{"text": "a", "seed": 8.0, "stop": null}}\n{line}\n')
    assert (good.prompt, repr(good.settings)) == ("a", "{'seed': 8}")
    assert cause in bad.problem


def test_naming_the_field_passes_over_those_that_are_no_settings():
    (row,) = read("-", '{"q": "a", "label": 1, "top_k": 2}', column="q")
    assert (row.prompt, row.settings) == ("a", {"top_k": 2})


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\n \n", "no row to run"),
        ("a.txt", "a\nb\né".encode("cp1252"), "line 3 has the byte 0xe9.*--encoding cp1252"),
        ("a.txt", "abc".encode("utf-16-le"), "without a byte-order mark.*--encoding utf-16-le"),
        ("a.csv", "prompt,seed,Seed\na,1,2\n", "2 columns named 'seed'"),
        ("a.csv", "prompt,temprature\na,1\n", "though temperature is.*--ignore temprature"),
        ("a.txt", "id\tprompt\n1\ta", "--format csv or --format text"),
        ("a.txt", "a\n" + "b" * ((8 << 20) + 1), "line 2 of a.txt is longer than the limit"),
        ("-", "id,text\n1,a", "--format csv or --format text"),
        ("-", "Prompt\na", "--format csv or --format text"),
        ("-", '{"question": "a"}', "--format jsonl or --format text"),
        ("-", '{"prompt": "a",}\n{"prompt": "b"}', "--format jsonl or --format text"),
        ("a.csv", "kind,question\nprompt,Why?\nprompt,How?\n", "no column named 'prompt'"),
        ("a.csv", "id,kind,question\n1,prompt,Why?\n", "no column named 'prompt'"),
        ("a.csv", "id,prompt\n", "no row to run"),
        ("a.csv", "kind;question\ntext;Why?\n", "no column named 'prompt'.*kind, question"),
        ("a.csv", "prompt,Prompt\na,b\n", "2 columns named 'prompt'"),
        ("a.json", '[{"prompt": "a"}]', "not JSON Lines"),
        ("a.jsonl", '{"q": "a"}', "line 1: the row has no 'prompt' field, only 'q'"),
        ("a.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, data, cause):
    with pytest.raises(FatalError, match=cause):
        read(name, data)


@pytest.mark.parametrize(
    ("saved", "given"),
    [("cp1252", "cp1252"), ("utf-16-le", "utf-16-le"), ("utf-8-sig", "cp1252"), ("utf-16", "gbk")],
)
def test_the_encoding_is_the_one_given_unless_the_file_is_marked(saved, given):
    data = "id;prompt\r\n1;“Café” €5\r\n".encode(saved)
    assert pairs("a.csv", data, encoding=given) == [("1", "“Café” €5")]


def test_an_encoding_that_needs_a_mark_is_refused_without_one():
    with pytest.raises(FatalError, match="--encoding utf-16-le"):
        read("a.txt", "abc".encode("utf-16-le"), encoding="utf-16")


def test_a_sentence_split_into_an_empty_column_is_not_run_cut():
    for table in ("id,prompt,\n1,Hello, world\n2,b,\n", "id,prompt,note\n1,Hello, world,\n2,b,\n"):
        bad, good = read("a.csv", table)
        assert ("quote text that holds the delimiter" in bad.problem, good.prompt) == (True, "b")


def test_lines_above_the_header_that_could_be_rows_are_mentioned(capsys):
    assert pairs("a.csv", "first\nsecond\nprompt\nlast\n") == [(None, "last")]
    assert "header on line 3; what is above is not run" in capsys.readouterr().err
