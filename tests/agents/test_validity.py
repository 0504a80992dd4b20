"""Whatever tokens the masks allow, a call that ends is valid for its tool."""

import json

import pytest

from tests.support.families import END, tool
from tests.support.formats import DIGIT, SCHEMAS, WORD, check_json, record
from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb

LIKED = [
    *("\n</parameter>\n", "</function>", '<|"|>', "<tool_call>", "</think>", "<think>", "cat"),
    *('{"name": "', "null", "12", "None", "[", "<|tool_call>", "<channel|>"),
]
MIXED = {
    "string or number": {"anyOf": [WORD, DIGIT | {"minimum": 5}]},
    "string or multiple": {"anyOf": [WORD, {"type": "integer", "multipleOf": 7}]},
    "string or array": {"anyOf": [WORD, {"type": "array", "items": DIGIT, "minItems": 2}]},
    "free string": {"type": "string"},
}
TOP = {
    "either": {"anyOf": [record(a=WORD), record(a=DIGIT | {"minimum": 5}, b=WORD)]},
    "free names": {"type": "object", "additionalProperties": DIGIT},
    "odd names": record(**{"a:b": DIGIT, "<x>": WORD, " ": DIGIT, "": DIGIT}),
    "counted": {**record(a=DIGIT, b=DIGIT, c=DIGIT), "required": [], "maxProperties": 1},
    "empty": record(),
}


def as_argument(schema):
    """Its references still lead into it."""
    text = json.dumps(schema).replace('"#/', '"#/properties/a/').replace('"#"', '"#/properties/a"')
    draft = {"$schema": schema["$schema"]} if schema is not True and "$schema" in schema else {}
    return record(a=json.loads(text)) | draft


PARAMETERS = {name: as_argument(each) for name, each in (SCHEMAS | MIXED).items()} | TOP
TOOLS = {name.replace(" ", "_"): schema for name, schema in PARAMETERS.items()}


def checked(model, plan, tokens, schemas):
    answer = model.read(plan, tokens)
    for call in answer.tool_calls:
        if call.complete:
            check_json(schemas[call.name], call.arguments)
    if tokens[-1] == END and answer.tool_calls:
        assert answer.finish_reason == pb.FINISH_REASON_TOOL_CALLS
        assert all(call.complete for call in answer.tool_calls)
    return answer


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4", "gemma4 with no markers"])
@pytest.mark.parametrize("name", TOOLS)
def test_arguments_are_valid_for_each_schema(model_of, family, name):
    model = model_of(family)
    tools = [tool(name, TOOLS[name], strict=True)]
    plan = model.plan(tools=tools, tool_choice=name, reasoning_effort="none")
    walks = [model.walk(plan, seed, 400, LIKED) for seed in range(4)]
    answers = [checked(model, plan, tokens, TOOLS) for tokens in walks]
    assert any(tokens[-1] == END for tokens in walks)
    for tokens, answer in zip(walks, answers, strict=True):
        assert tokens[-1] != END or (len(answer.tool_calls), answer.text) == (1, "")


@pytest.mark.parametrize("family", ["qwen3 coder", "gemma4 with no markers"])
def test_a_string_with_a_large_bound_can_be_ended(model_of, family):
    model, long = model_of(family), {"type": "string", "maxLength": 30_000}
    schemas = {"f": record(a=long, b={"anyOf": [long, {"type": "array", "maxItems": 0}]})}
    plan = model.plan(tools=[tool("f", schemas["f"], strict=True)], tool_choice="f")
    answers = [checked(model, plan, model.walk(plan, n, 600, LIKED), schemas) for n in range(4)]
    assert any(call.complete for answer in answers for call in answer.tool_calls)


@pytest.mark.parametrize("choice", ["auto", "required", "none"])
@pytest.mark.parametrize("format", [None, record(name=WORD)])
def test_an_answer_keeps_to_the_choice_and_the_format(model, choice, format):
    schemas = {"get": record(a=DIGIT), "get_all": record(b=WORD)}
    tools = [tool(*each) for each in schemas.items()]
    plan = model.plan(tools=tools, tool_choice=choice, json_schema=format, reasoning_budget=5)
    ended = []
    for seed in range(25):
        tokens = model.walk(plan, seed, 200, LIKED)
        answer = checked(model, plan, tokens, schemas)
        ended += [answer] * (tokens[-1] == END)
    with_calls = [answer for answer in ended if answer.tool_calls]
    assert len(ended) > 10
    if choice != "auto":
        assert with_calls == (ended if choice == "required" else [])
    for answer in ended:
        if format and not answer.tool_calls:
            check_json(format, answer.text)


@pytest.mark.parametrize("family", ["qwen3", "mistral small", "mistral nemo", "gpt-oss"])
def test_a_set_has_no_item_twice_and_another_tools_list_may(model_of, family):
    model, bits = model_of(family), {"type": "array", "items": {"enum": [0, 1]}, "minItems": 2}
    schemas = {
        "set": record(a=bits | {"uniqueItems": True}),
        "list": record(a=bits | {"minItems": 3}),
    }
    tools = [tool(*each, strict=True) for each in schemas.items()]
    plan = model.plan(tools=tools, tool_choice="required", reasoning_effort="none")
    answers = [checked(model, plan, model.walk(plan, seed), schemas) for seed in range(12)]
    assert {call.name for each in answers for call in each.tool_calls if call.complete} == {
        *schemas
    }


@pytest.mark.parametrize(
    ("family", "schema", "cause"),
    [
        ("qwen3", record(a={"$ref": "other.json"}), "other.json"),
        ("qwen3", record(a={"type": "string", "pattern": r"(a)\1"}), "back-references"),
        ("qwen3", {"type": "string"}, "no value can be written"),
        ("qwen3.5", record(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("gemma4", {"type": "object", "minProperties": 2}, "minProperties"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(
    model_of, family, schema, cause
):
    model, other = model_of(family), tool("other", record(a=DIGIT))
    with pytest.raises(RequestError, match=f"'f' is strict, and .*{cause}"):
        model.plan(tools=[tool("f", schema, strict=True), other])
    plan = model.plan(tools=[tool("f", schema), other], tool_choice="required", reasoning_budget=0)
    schemas = {"f": {"type": "object"}, "other": record(a=DIGIT)}
    answers = [checked(model, plan, model.walk(plan, n, liked=LIKED), schemas) for n in range(12)]
    assert {call.name for each in answers for call in each.tool_calls if call.complete} == {
        *schemas
    }


@pytest.mark.parametrize(
    ("schema", "arguments", "allowed"),
    [
        ({"properties": {"a": DIGIT, "b": DIGIT}}, '{"b": 1, "a": 2}', True),
        ({"properties": {"a": DIGIT, "b": DIGIT}}, '{"a": 1, "a": 2}', False),
        ({"properties": {"a": DIGIT, "b": DIGIT}, "required": ["b"]}, '{"a": 1}', False),
        ({"properties": {"a": DIGIT}}, '{"c": 1}', False),
        ({"properties": {"a": DIGIT}, "additionalProperties": True}, '{"c": 1, "a": 1}', True),
        ({"type": "object"}, '{"c": 1, "c": 2}', False),
        ({"type": "object"}, r'{"c": "\u00e9\ud83d\ude48\/"}', True),
        ({"type": "object"}, r'{"c": "\ud83d"}', False),
        (None, "{}", True),
        (None, '{"c": 1}', False),
    ],
)
def test_which_arguments_may_be_written(model_of, schema, arguments, allowed):
    model = model_of("qwen2.5")
    tokens = model.ids(f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>')
    guide = model.guide(model.plan(tools=[tool("f", schema)]))
    assert (guide.accepted(tokens) == len(tokens)) == allowed
