"""json_schema and regex through the whole service, on a tiny model."""

import json
import subprocess
import sys

import grpc
import pytest

from tests.support.formats import END, PERSON, REGEXES, SCHEMAS, check_json, check_regex
from tests.support.processes import run
from tokenloom import Client, TokenloomError
from tokenloom.v1 import generation_pb2 as pb


@pytest.fixture
def address(tiny_service):
    return tiny_service


@pytest.fixture
def client(address):
    with Client(address) as client:
        yield client


def finished(answer):
    assert {output.finish_reason for output in answer.outputs} <= {"eos", "length"}
    return [output.text for output in answer.outputs if output.finish_reason == "eos"]


def test_every_answer_that_ends_by_itself_validates(client):
    count = 0
    for seed, schema in enumerate(SCHEMAS.values()):
        settings = {"seed": seed, "num_sequences": 8, "max_new_tokens": 60, "presence_penalty": 1}
        for text in finished(client.generate("a", json_schema=schema, **settings)):
            check_json(schema, text)
            count += 1
    assert count > 5 * len(SCHEMAS)


@pytest.mark.parametrize("settings", [{}, {"seed": 1, "top_k": 5}, {"num_beams": 3}], ids=str)
def test_every_way_of_decoding_keeps_to_a_regex(client, settings):
    for regex in REGEXES[:4]:
        (text,) = finished(client.generate("the cat", regex=regex, **settings))
        check_regex(regex, text)


def test_the_spelling_of_a_control_token_is_given_as_text(client):
    assert finished(client.generate("a", regex="</s><unk>")) == ["</s><unk>"]
    assert finished(client.generate("a", json_schema={"enum": ["<s>"]})) == ['"<s>"']


@pytest.mark.parametrize("settings", [{}, {"seed": 1}, {"num_beams": 3}], ids=str)
def test_every_way_of_decoding_fills_a_set_without_repeats(client, settings):
    schema = {"items": {"enum": ["a", "ab", 1, 12]}, "uniqueItems": True, "minItems": 4}
    (text,) = finished(client.generate("a", json_schema=schema | {"type": "array"}, **settings))
    assert sorted(json.loads(text), key=str) == [1, 12, "a", "ab"]


def test_log_probabilities_are_the_models_own(client):
    (output,) = client.generate([5, 6], json_schema=PERSON, logprobs=1, seed=0).outputs
    scored = client.generate([5, 6, *output.token_ids], max_new_tokens=0).prompt_score
    assert output.logprobs == scored.logprobs[1:]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"json_schema": ""}, "json_schema is empty"),
        ({"regex": ""}, "regex is empty"),
        ({"json_schema": {"title": "é" * 70_000}}, "json_schema has .* the limit is 131072"),
        ({"regex": "a" * 20_000}, "regex has 20000 bytes; the limit is 16384"),
        ({"json_schema": {"$dynamicRef": "#"}}, "dynamicRef' at '#' is not supported"),
        ({"json_schema": {"const": {1}}}, "json_schema cannot be"),
        ({"json_schema": {}, "regex": "a"}, "json_schema or regex, not both"),
        ({"regex": "a", "stop": "x"}, "stop does not work with regex"),
        ({"regex": "a", "stop_token_ids": [0]}, "stop_token_ids does not work"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos does not work"),
        ({"regex": "a", "min_new_tokens": 1}, "min_new_tokens does not work"),
        ({"regex": "a", "no_repeat_ngram_size": 2}, "no_repeat_ngram_size does not work"),
        ({"regex": "a", "max_new_tokens": 0}, "only scores; remove regex"),
        ({"regex": "a|b", "num_beams": 3, "num_sequences": 3}, "2 answers; lower num_sequences"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_refusals_name_their_cause(client, settings, words):
    with pytest.raises(TokenloomError, match=words) as refusal:
        client.generate("a", **settings)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("settings", [{"seed": 3}, {"num_beams": 2}], ids=str)
async def test_a_stream_resumes_from_any_point_but_not_from_a_forgery(stub, settings):
    request = pb.GenerateRequest(text="a", json_schema=json.dumps(PERSON), **settings)
    whole = await stub.Generate(request)
    (output,), request.fingerprint = whole.outputs, whole.fingerprint
    tokens = output.token_ids[:]

    async def resume(received):
        del request.received[:]
        request.received.add(token_ids=received)
        return [each async for delta in stub.GenerateStream(request) for each in delta.outputs]

    for count in (1, 7, len(tokens) - 1, len(tokens)):
        rest = await resume(tokens[:count])
        assert [token for each in rest for token in each.token_ids] == tokens[count:]
        assert "".join(each.text for each in rest) == output.text
    for forged, words in (
        (tokens[1:], "breaks the json_schema at token 0"),
        ([*tokens[:3], END], "breaks the json_schema at token 3"),
        ([2**32 - 1], "holds token id 4294967295"),
    ):
        with pytest.raises(grpc.RpcError, match=words) as refusal:
            await resume(forged)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_command_reads_a_schema_from_a_file_or_its_flag(client, address, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(PERSON, indent=2), "utf-16")
    expected = client.generate("a", json_schema=PERSON).text + "\n"
    for schema in (path, json.dumps(PERSON)):
        assert (
            run("generate", "--address", address, "--json-schema", schema, "a").stdout == expected
        )


@pytest.mark.integration
def test_importing_a_role_does_not_import_llguidance():
    modules = "tokenloom_gateway.app, tokenloom_model.serving.compiling, tokenloom.runtime.matching"
    code = f"import sys, {modules}; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
