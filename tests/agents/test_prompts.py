"""What a template is given of tools, calls and results."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support import families
from tests.support.families import FAMILIES, TEMPLATES, USER, InProcess, tool
from tokenloom.runtime.chat_formats import TOOL_FORMATS
from tokenloom.runtime.chat_formats.base import ARGUMENTS, ID, NAME
from tokenloom.runtime.errors import FatalError, RequestError
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_tokenizer.encoder import Encoder

SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
TOOLS = [tool("find", SCHEMA)]


def history(*values, result="sunny", reasoning=None):
    calls = [
        {"id": f"abcdefgh{at}", "type": "function", "function": {"name": "find", "arguments": each}}
        for at, each in enumerate(values)
    ]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"{result}{at}"}
        for at, call in enumerate(calls)
    ]
    return [USER, answer | ({"reasoning_content": reasoning} if reasoning else {}), *results]


def test_the_prompt_is_that_of_transformers(model):
    messages = history({"z": "é\n", "a": 1.5})
    template = (TEMPLATES / f"{model.family.template}.jinja").read_text()
    names = {"bos_token": "<s>", "eos_token": model.family.special.split()[0]}
    [expected], _ = render_jinja_template(
        [messages], TOOLS, chat_template=template, add_generation_prompt=True, **names
    )
    assert model.plan(messages, tools=TOOLS).prompt.ids == model.ids(expected)


def test_parallel_calls_are_all_shown_whatever_their_ids(model):
    messages = json.loads(
        json.dumps(history({"z": "one"}, {"z": "two"})).replace("abcde", "call_-")
    )
    prompt = model.prompt(messages, tools=TOOLS)
    order = ["one", "two", "sunny0"] if model.family.parallel else ["one", "sunny0", "two"]
    places = [prompt.rindex(word) for word in (*order, "sunny1")]
    assert places == sorted(places)


def test_what_others_wrote_holds_no_marker(model):
    markers = " ".join((model.family.special, model.family.plain))

    def controls(text):
        messages = history({"z": text}, result=text, reasoning=text)
        messages[0] = {"role": "user", "content": text}
        messages[1]["content"] = (
            "So." if text == "text" else text.replace("think>", "").replace("channel", "")
        )
        keys = {word[1:-1]: "" for word in text.split()}  # A template may write a key as a tag.
        schema = SCHEMA | {"description": text, "properties": {"z": {"type": "string"} | keys}}
        tools = [tool("find", schema, description=text)]
        ids = model.plan(messages, tools=tools).prompt.ids
        assert model.vocabulary.decode(ids).count(text) >= 3 or model.family.format != "qwen-xml"
        return [token for token in ids if token in model.vocabulary.added.values()]

    assert controls(markers) == controls("text")


def test_results_are_shown_in_the_order_of_their_calls(model):
    *before, first, second = history({"z": "one"}, {"z": "two"})
    in_order = model.prompt([*before, first, second], tools=TOOLS)
    assert model.prompt([*before, second, first], tools=TOOLS) == in_order


def test_no_instruction_or_question_around_a_result_is_lost(model):
    def message(role, text):
        return {"role": role, "content": text}

    messages = [message("system", "rule1"), message("system", "rule2"), *history({})]
    messages += message("user", "ask3"), message("assistant", "say4"), message("system", "rule5")
    messages += history({}, result="rainy")
    prompt = model.prompt(messages, tools=TOOLS)
    places = [
        prompt.index(word) for word in ("rule1", "rule2", "sunny", "ask3", "say4", "rule5", "rainy")
    ]
    assert places == sorted(places)


def test_a_format_is_shown_only_beside_tools(model_of):
    model, schema = model_of("qwen3"), {"enum": ["zebra"]}
    assert "zebra" in model.prompt([USER], tools=TOOLS, json_schema=schema)
    assert model.prompt([USER], json_schema=schema) == model.prompt([USER])


def test_a_choice_may_have_a_default_that_is_no_string(model):
    properties = {"z": {"type": "integer", "enum": [1, 2], "default": 1}}
    assert "find" in model.prompt([USER], tools=[tool("find", SCHEMA | {"properties": properties})])


def test_a_call_that_was_cut_can_be_sent_back(model_of):
    prompt = model_of("qwen3").prompt(history('{"z": "cu'), tools=TOOLS)
    assert r'{"INVALID_JSON": "{\"z\": \"cu"}' in prompt


def test_an_instruction_that_the_template_would_refuse_is_shown(model_of):
    def system(text):
        return {"role": "system", "content": text}

    messages = [system("first"), system("second"), *history({}), system("third")]
    prompt = model_of("qwen3.5").prompt(messages, tools=TOOLS)
    assert "first\nsecond<|im_end|>" in prompt
    assert "user\nthird" in prompt


def test_smollm3_has_its_calls_written_back_after_their_reasoning(tmp_path, integration):
    folder = fetch(ModelSource.parse("HuggingFaceTB/SmolLM3-3B"), weights=False)
    template = (folder / "chat_template.jinja").read_text()
    model = InProcess(families.save(tmp_path, FAMILIES["qwen3"], template))
    call = '<tool_call>\n{"name": "find", "arguments": {"z": "x"}}\n</tool_call><|im_end|>'
    for reasoning, effort, before in (
        ("Hm.", None, "<think>\nHm.\n</think>\n\n"),
        (None, None, "<think>\n\n</think>\n"),
        ("Hm.", "none", "<think>\n\n</think>\n"),
    ):
        options = {"tools": TOOLS, "reasoning_effort": effort}
        prompt = model.prompt(history({"z": "x"}, reasoning=reasoning), **options)
        assert prompt.startswith(model.prompt([USER], **options))
        assert f"assistant\n{before}{call}" in prompt
    results = "\n".join(f"<tool_response>\nsunny{at}\n</tool_response>" for at in (0, 1))
    assert f"user\n{results}<|im_end|>" in model.prompt(history({}, {}), tools=TOOLS)


@pytest.mark.parametrize("name", ["qwen3 coder", "gemma4", "ministral", "llama3"])
def test_calls_are_written_back_as_the_family_writes_them(model_of, tmp_path, name):
    real, tools = model_of(name), TOOL_FORMATS[FAMILIES[name].format]
    example = tools.layouts[0].translate(dict.fromkeys(map(ord, (NAME, ID, ARGUMENTS)), "X"))
    template = "{{ tools }}" + "{% raw %}" + example + "{% endraw %}"
    template += "{% for m in messages if m.role != 'tool' %}|{{ m.content }}{% endfor %}"
    forgetful = InProcess(families.save(tmp_path, FAMILIES[name], template))
    messages = history({"a": [1, {"b": True}], "z": " x\n"})
    written, result = forgetful.prompt(messages, tools=TOOLS).split("|Go on.|")[1].rsplit("|", 1)
    assert written in real.prompt(messages, tools=TOOLS)
    assert ("find" in written, result) == (True, "sunny0".join(tools.around_result))


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("microsoft-Phi-3.5-mini-instruct", "cannot show tools; serve a model that can, such as"),
        ("GLM-4.6", "format that is not implemented"),
    ],
)
def test_a_template_with_no_known_format_says_so(tmp_path, integration, template, words):
    model = InProcess(families.save(tmp_path, FAMILIES["qwen3"]._replace(template=template)))
    with pytest.raises(RequestError, match=words):
        model.plan(tools=TOOLS)
    assert model.prompt([USER], tools=TOOLS, tool_choice="none") == model.prompt([USER])
    prompt = model.prompt(history({"z": "there"}), tools=TOOLS, tool_choice="none")
    assert prompt.index("there") < prompt.index("sunny")


def test_a_given_template_changes_the_hash_however_it_was_saved(tiny_model, tmp_path):
    source, path = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}", tmp_path / "t.jinja"
    hashes = []
    for saved in (source, "\ufeff" + source.replace("\n", "\r\n"), source + "x"):
        path.write_bytes(saved.encode())
        hashes.append(Encoder(tiny_model, path).card.tokenizer_hash)
    assert hashes[0] == hashes[1] not in (hashes[2], Encoder(tiny_model).card.tokenizer_hash)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
        (b"", "not a Jinja template"),
        (b"{% for m in messages %}", "--chat-template cannot be read: Unexpected end"),
        (b'{"chat_template": "{{ messages }}"}', "is JSON"),
    ],
)
def test_a_template_file_that_is_unfit_is_refused(tiny_model, tmp_path, saved, words):
    (path := tmp_path / "t.jinja").write_bytes(saved)
    with pytest.raises(FatalError, match=words):
        Encoder(tiny_model, path)
