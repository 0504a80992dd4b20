"""Random calls, as each family's own template writes them, come back byte for byte."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.families import END, TEMPLATES, USER, called, tool
from tokenloom.v1 import generation_pb2 as pb

# In a value, this stands for a "<" or "[" that begins a marker's spelling in ordinary tokens.
LESS, BRACKET = "\ue000", "\ue001"
PIECES = [
    *(
        "def f():\n",
        "    return 1\n",
        "\t",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        '"',
        "'",
        "\\",
        "\\n",
        "\x1b",
    ),
    *("naïve", "日本語", "🙈", "\u2028", "{", "}", '{"a": 1}', ",", ":", "12", "null", "True", "/"),
    *(f"{LESS}/tool_call>", f"{LESS}/think>", f"{LESS}|im_end|>", f"{BRACKET}TOOL_CALLS]", "<b>"),
]
NAMES = ["path", "a b", "Ünï", "x", "offset", "n-1"]


def random_value(rng, depth=0):
    kind = rng.choice(
        ["string"] * 4
        + ["integer", "number", "boolean", "null"]
        + ["array", "object"] * (depth < 3)
    )
    if kind == "array":
        pairs = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        items = {"items": {"anyOf": [schema for _, schema in pairs]}} if pairs else {}
        return [value for value, _ in pairs], {"type": kind} | items
    if kind == "object":
        return random_object(rng, depth + 1)
    values = {
        "string": "".join(rng.choices(PIECES, k=rng.randrange(6))),
        "integer": rng.randrange(-(10**12), 10**12),
        "number": rng.choice([0.5, -1.25e-07, 3.0]),
        "boolean": rng.random() < 0.5,
        "null": None,
    }
    return values[kind], {"type": kind}


def random_object(rng, depth=0):
    """Its names are sorted, as Gemma's template writes them, and the schema's are not."""
    pairs = {name: random_value(rng, depth) for name in rng.sample(NAMES, rng.randrange(4))}
    schema = {"type": "object", "properties": {name: pair[1] for name, pair in pairs.items()}}
    value = {name: pairs[name][0] for name in sorted(pairs, key=str.lower)}
    return value, schema | {"required": [*pairs][:1]}


def as_written(model, tools, message):
    """The tokens of the assistant's turn."""
    template = (TEMPLATES / f"{model.family.template}.jinja").read_text()
    names = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}

    def render(messages, **more):
        return render_jinja_template([messages], tools, chat_template=template, **names, **more)[0][
            0
        ]

    prompt, whole = render([USER], add_generation_prompt=True), render([USER, message])
    assert whole.startswith(prompt)
    text = whole[len(prompt) :]
    tokens = []
    for index, part in enumerate(text.replace(BRACKET, f"{LESS}{BRACKET}").split(LESS)):
        sign = "[" if part.startswith(BRACKET) else "<" * bool(index)
        tokens += model.spelt(sign) + model.ids(part.removeprefix(BRACKET))
    return tokens[: tokens.index(END) + 1]


def real(text):
    return text.replace(LESS, "<").replace(BRACKET, "[")


@pytest.mark.parametrize("seed", range(12))
def test_calls_come_back_byte_for_byte(model, seed):
    rng = random.Random(seed)
    made = [random_object(rng) for _ in range(rng.randint(1, 3) if model.family.parallel else 1)]
    names = ["get", "get_all", "files.read-2"][: len(made)]
    tools = [tool(name, schema, strict=True) for name, (_, schema) in zip(names, made, strict=True)]
    calls = [
        {"id": "abcDEF123", "type": "function", "function": {"name": name, "arguments": value}}
        for name, (value, _) in zip(names, made, strict=True)
    ]
    thought = 'Say {"name": "get"}.\n\n  Then 🙈' * model.family.reasons
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    message |= {"reasoning_content": thought, "thinking": thought}
    tokens = as_written(model, tools, message)

    plan = model.plan(tools=tools, template_args={"enable_thinking": True})
    assert plan.prompt.chat.formats.tools == model.family.format
    answer = model.read(plan, tokens)
    written = [real(json.dumps(value, ensure_ascii=False)) for value, _ in made]
    assert called(answer) == list(zip(names, written, strict=True))
    assert (answer.reasoning, answer.text) == (thought, "")
    assert answer.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert all(call.complete for call in answer.tool_calls)
    assert len({call.id for call in answer.tool_calls}) == len(calls)
    guide = model.guide(plan)
    assert guide.accepted(tokens) == len(tokens) - 1
    assert END in model.allowed(guide, tokens[:-1])

    cut = model.read(plan, tokens[: rng.randrange(len(tokens) // 2, len(tokens))])
    assert cut.finish_reason == pb.FINISH_REASON_LENGTH
    for call, whole in zip(cut.tool_calls, answer.tool_calls, strict=False):
        assert (call.id, call.name) == (whole.id, whole.name)
        assert call.arguments
        assert whole.arguments.startswith(call.arguments)
        assert call.complete == (call.arguments == whole.arguments)


def test_a_long_string_streams_as_it_is_made(model):
    tools = [tool("write", {"type": "object", "properties": {"text": {"type": "string"}}})]
    function = {"name": "write", "arguments": {"text": "z" * 50}}
    call = {"id": "abcDEF123", "type": "function", "function": function}
    tokens = as_written(model, tools, {"role": "assistant", "content": "", "tool_calls": [call]})
    plan = model.plan(tools=tools, template_args={"enable_thinking": True})
    parts = [call.arguments for delta in model.deltas(plan, tokens) for call in delta.tool_calls]
    assert parts.count("z") == 50
