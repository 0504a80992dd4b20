"""A format is either enforced in full or refused with its cause."""

import json
import socket

import pytest

from tests.support import tiny
from tests.support.formats import DIGIT, END, record, tiny_matchers
from tokenloom.v1.worker_pb2 import Row
from tokenloom_gateway.structured.checker import run_check
from tokenloom_gateway.structured.checkers import CheckRequest
from tokenloom_gateway.structured.translation import regex_grammar

TOKENIZER = tiny.byte_level_tokenizer()
DRAFT = "http://json-schema.org/draft-0{}/schema#"
GRAMMARS = tiny_matchers(TOKENIZER).grammars


def refusal(field, source, received=None):
    if received:
        source = Row(grammar=regex_grammar(source)).SerializeToString()
    result = run_check(CheckRequest(field, source, received or {}, "", 0, (), "", 0), GRAMMARS)
    return f"{result.field} {result.problem}".strip()


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{", "not valid JSON"),
        ('{"maximum": NaN}', "'NaN' is not a finite"),
        ('{"maximum": 1e999}', "'1e999' is not a finite"),
        ('{"type": "null", "type": "string"}', "key 'type' twice"),
        ('{"const": "\\ud800"}', "not valid JSON"),
        ('{"items":' * 2000 + "{}" + "}" * 2000, "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        ([], "'#' must be an object"),
        (record(a="string"), "'#/properties/a' must be an object"),
        ({"anyOf": {}}, "'anyOf' at '#' must be a list"),
        ({"properties": []}, "properties at '#' must be an object"),
        ({"anyOf": [True, {"$dynamicRef": "#a"}]}, "'$dynamicRef' at '#/anyOf/1' is not supported"),
        ({"contains": {}, "unevaluatedItems": False}, "'unevaluatedItems' at '#' is not"),
        ({"allOf": [{}], "unevaluatedProperties": False}, "'unevaluatedProperties' at '#' is not"),
        ({"$schema": DRAFT.format(3), "extends": {}}, "'extends' at '#' is not supported"),
        ({"type": "string", "pattern": "a[b"}, "unclosed character class"),
        ({"items": {"pattern": "(?<=a)b"}}, "'pattern' at '#/items' cannot be kept to"),
        ({"patternProperties": {r"(a)\1": {}}}, "'patternProperties' at '#' cannot be kept to"),
        (record(a=DIGIT | {"required": True}), "'required' at '#/properties/a' must be a list"),
        ({"minimum": 1e20}, "only numbers beyond"),
        ({"multipleOf": 0}, "'multipleOf' at '#' must be above 0"),
        ({"$ref": "#/$defs/a"}, "leads to no schema"),
        ({"$ref": 3}, "'$ref' at '#' must be a string"),
        ({"$ref": "#"}, "leads back to itself"),
        (False, "satisfies the schema at '#'"),
        (record(a=record(b=DIGIT | {"minimum": 10})), "at '#/properties/a/properties/b'"),
        (record(a={"$ref": "#"}), "no value can be written"),
        ({"type": "string", "pattern": r"\x01"}, "no value can be written"),
        ({"type": "string", "not": {"format": "date"}}, "no value can be written"),
        ({"type": "strin"}, "strin"),
        ({"minLength": -1}, "minLength"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, words):
    message = refusal("json_schema", schema if isinstance(schema, str) else json.dumps(schema))
    assert message.startswith("json_schema cannot be used: ")
    assert words in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("regex", "words"),
    [
        ("(a", "unclosed group"),
        ("a\\", "lone backslash"),
        (r"(a)\1", "backreferences"),
        (r"\bcat", "lookarounds"),
        (r"[^\s\S]", "no text can complete it"),
    ],
)
def test_a_regex_that_cannot_be_enforced_is_refused(regex, words):
    assert words in refusal("regex", regex).removeprefix("regex cannot be used: ")


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema"
        assert "nothing is fetched" in refusal("json_schema", json.dumps({"$ref": url}))
        named = {"$id": url, "$schema": url, "$ref": "#/$defs/a", "$defs": {"a": DIGIT}}
        assert not refusal("json_schema", json.dumps(named))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_byte_order_mark_is_fine():
    assert not refusal("json_schema", "\ufeff{}\r\n")


@pytest.mark.parametrize(
    ("text", "ended", "broken_at"),
    [("", False, None), ("1", False, None), ("19", True, None), ("1x", False, 1), ("1", True, 1)],
)
def test_received_tokens_must_keep_to_the_format(text, ended, broken_at):
    tokens = [*map(TOKENIZER.token_to_id, text)] + [END] * ended
    message = refusal("regex", r"\d\d", {3: tokens})
    expected = f"received for index 3 breaks the regex at token {broken_at}" if broken_at else ""
    assert message.partition(" (")[0] == expected
