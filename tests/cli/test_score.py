import json

import pytest

from tests.support.processes import run
from tokenloom import Client


@pytest.fixture
def score(tiny_service):
    def records(*arguments, **options):
        done = run("score", "--address", tiny_service, *arguments, **options)
        return done, [json.loads(line) for line in done.stdout.splitlines()]

    return records


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_each_line_of_a_file_is_scored_as_it_stands(
    score, tiny_service, tmp_path, encoding, newline
):
    texts = [" the cat ", "naïve\u2028café"]
    (path := tmp_path / "lines.txt").write_bytes(
        newline.join([texts[0], "", f"\ufeff{texts[1]}", ""]).encode(encoding)
    )
    _, records = score("--context=a dog", "--per-token", path)
    with Client(tiny_service) as client:
        expected = client.score(texts, context="a dog")
    assert [(r["line"], r["text"]) for r in records] == [(1, texts[0]), (3, texts[1])]
    assert [(r["logprobs"], r["perplexity"]) for r in records] == [
        (s.logprobs, s.perplexity) for s in expected
    ]


def test_a_file_in_another_encoding_is_read_once_that_is_named(score):
    data = "“café”\r\n".encode("cp1252")
    done, _ = score(stdin=data)
    assert (done.returncode, "--encoding cp1252" in done.stderr) == (1, True)
    _, (record,) = score("--encoding=cp1252", "--cache-salt=mine", stdin=data)
    assert record["text"] == "“café”"


def test_a_line_that_is_too_long_costs_only_its_own_score(score):
    done, records = score(stdin=b"a\n" * 200 + b"Q" * 500_000 + b"\nb")
    assert [record["line"] for record in records] == list(range(1, 203))
    assert [record["line"] for record in records if "error" in record] == [201]
    assert done.returncode == 1
    assert done.stderr.startswith("Error: line 201: the line has 500000 tokens")


def test_a_bad_stride_is_reported_once(score):
    done, records = score("--stride=0", stdin=b"a\nb\n")
    assert (done.returncode, records, len(done.stderr.splitlines())) == (1, [], 1)
