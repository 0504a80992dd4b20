"""A format is either enforced in full or refused with its cause."""

import json
import socket

import pytest

from tests.support import tiny
from tests.support.formats import DIGIT, END, record, tiny_matchers
from tokenloom_gateway.formats.checker import judge
from tokenloom_gateway.formats.questions import Question

TOKENIZER = tiny.byte_level_tokenizer()
GRAMMARS = tiny_matchers(TOKENIZER).grammars


def refusal(field, source, received=None):
    return judge(Question(field, source, received or {}, "", 0, (), "", 0), GRAMMARS).refusal


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{", "not valid JSON"),
        ('{"maximum": NaN}', "'NaN' is not a finite"),
        ('{"maximum": 1e999}', "'1e999' is not a finite"),
        ('{"type": "null", "type": "string"}', "key 'type' twice"),
        ('{"const": "\\ud800"}', "not valid JSON"),
        ('{"items":' * 200 + "{}" + "}" * 200, "nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        ([], "'#' must be an object"),
        (record(a="string"), "'#/properties/a' must be an object"),
        ({"anyOf": {}}, "anyOf at '#' must be a list"),
        (record(a={"minLenght": 1}), "'minLenght' at '#/properties/a' is not supported; did you"),
        ({"$defs": {"a": {"nullable": True}}}, "'nullable' at '#/$defs/a'"),
        ({"anyOf": [True, {"uniqueItems": True}]}, "'uniqueItems' at '#/anyOf/1'"),
        ({"items": {"not": {}}}, "'not' at '#/items'"),
        ({"contentEncoding": "base64"}, "'contentEncoding'"),
        ({"x-guidance": {"lenient": True}}, "'x-guidance'"),
        ({"type": "integer", "format": "int32"}, "only on strings"),
        ({"format": "colour"}, "colour"),
        ({"additionalItems": False}, "unless items is a list"),
        ({"prefixItems": [{}], "items": [{}]}, "beside a list"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "prefixItems": [{}]}, "draft"),
        ({"minProperties": 2}, "repeating a key"),
        ({"enum": [[2**53 + 1]]}, "'enum' at '#' holds a number beyond"),
        ({"enum": ["a", "b\x01"]}, "'enum' at '#' holds a control character"),
        ({"const": {"a": ["b\x7f"]}}, "'const' at '#' holds a control character"),
        ({"type": "string", "pattern": "a[b"}, "unclosed character class"),
        (record(a=DIGIT | {"required": True}), "'required' at '#/properties/a' must be a list"),
        ({"minimum": 1e20}, "only numbers beyond"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
        ({"$ref": "#/$defs/a"}, "leads to no schema"),
        ({"$ref": "#/default", "default": {"nullable": True}}, "leads to no schema"),
        ({"$ref": 3}, "must start with '#'"),
        ({"items": {"$id": "urn:a", "items": {"$ref": "#"}}}, "keep it to the root"),
        ({"$ref": "#"}, "no text can complete it"),
        (False, "Unsatisfiable"),
        (DIGIT | {"minimum": 10}, "Unsatisfiable"),
        ({"type": "strin"}, "strin"),
        ({"minLength": -1}, "minLength"),
        ({"pattern": "(?=a)"}, "look-around"),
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
