import pytest

from tests.cli.batch.test_reading import read


def test_naming_the_field_keeps_the_settings_of_openais_names():
    (row,) = read("a.jsonl", '{"q": "a", "max_tokens": 2, "speed": 3, "content": 4}', column="q")
    assert row.settings == {"max_tokens": 2}


@pytest.mark.parametrize("name", ["temprature", "maxNewTokens", "topP", "do_sample", "max_length"])
def test_a_field_that_looks_like_a_setting_is_refused_until_it_is_ignored(name):
    lines = f'{{"q": "a", "{name}": 1}}\n{{"q": "b"}}'
    assert f"--ignore {name.lower()}" in read("a.jsonl", lines, column="q")[0].problem
    row, _ = read("a.jsonl", lines, column="q", ignored=(name,))
    assert (row.prompt, row.settings) == ("a", {})


def test_a_field_that_may_be_data_is_passed_over_with_one_warning(capsys):
    rows = read("a.jsonl", '{"q": "a", "n": 57}\n{"q": "b", "n": 58}', column="q")
    assert [row.settings for row in rows] == [{}, {}]
    assert capsys.readouterr().err.count("'n' is passed over") == 1


def test_a_tables_columns_set_each_rows_settings(capsys):
    table = (
        "prompt;Max tokens;Temperature;ignore_eos;stop;logit_bias;note\n"
        'a;8,0;0,7;TRUE; ;"{""5"": -1}";x\n'
        'b;;1;;"[""."", ""!""]"\n'
    )
    first, second = (row.settings for row in read("a.csv", table))
    assert first == {
        "max_tokens": 8,
        "temperature": 0.7,
        "ignore_eos": True,
        "stop": " ",
        "logit_bias": {"5": -1},
    }
    assert second == {"temperature": 1, "stop": [".", "!"]}
    assert "--ignore temperature" in capsys.readouterr().err
    assert read("a.csv", table, ignored=("Temperature", "stop"))[1].settings == {}


@pytest.mark.parametrize("cell", ["1.000", "many", "2.5", "[1"])
def test_a_cell_that_is_no_value_of_its_setting_costs_its_row(cell):
    bad, good = read("a.csv", f"prompt,max_tokens\na,{cell}\nb,2\n")
    assert ("max_tokens" in bad.problem, good.settings) == (True, {"max_tokens": 2})
