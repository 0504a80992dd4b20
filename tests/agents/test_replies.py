"""How an answer is parted into reasoning, text and calls."""

import pytest
import torch

from tests.support.families import END, USER, called, tool
from tests.support.formats import DIGIT, record
from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.cache.sequence import Sequence
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.runners.edits import apply_edits

TOOLS = [tool("f", {"type": "object"})]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "END"}}\n</tool_call>'
CALLED = [("f", '{"a": "END"}')]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"


def parts(model, tokens, messages=(USER,), **options):
    plan = model.plan(messages, **options)
    tokens = [*(model.ids(tokens) if isinstance(tokens, str) else tokens), END]
    if guide := model.guide(plan):
        assert guide.accepted(tokens) == len(tokens) - 1
        assert END in model.allowed(guide, tokens[:-1])
    answer = model.read(plan, tokens)
    return answer.reasoning, answer.text, called(answer)


@pytest.mark.parametrize("family", ["qwen3", "qwen3 with no markers"])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("\n\n  plain <think> text\n", ("", "\n\n  plain <think> text\n", [])),
        ("<think>\na\n\n b\n</think>\n\n    code\n", ("a\n\n b", "    code\n", [])),
        ("\n<think>\n\n</think>\n\nyes <tool_c", ("", "yes <tool_c", [])),
        (f"<think>maybe {CALL}</think>no", (f"maybe {CALL}", "no", [])),
        (f"<think>x</think>\n\nFirst this.\n{CALL}\n{CALL}\n", ("x", "First this.", CALLED * 2)),
        ("<think>a</think>\n</think>\n\nb", ("a", "b", [])),
        (f"{CALL}\n\nDone", ("", "", CALLED)),
    ],
)
def test_the_parts_of_an_answer(model_of, family, written, expected):
    assert parts(model_of(family), written, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("family", "written", "expected"),
    [
        ("gpt-oss", f"{ANALYSIS}hm{NEXT}{FINAL}yes", ("hm", "yes", [])),
        (
            "gpt-oss",
            f"{ANALYSIS}hm{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
            ("hm", "Wait.", [("f", "{}")]),
        ),
        ("ministral", "[THINK]hm[/THINK]So[TOOL_CALLS]f[ARGS]{}", ("hm", "So", [("f", "{}")])),
        ("gemma4", "Yes.", ("", "Yes.", [])),
        ("llama3", '<|python_tag|>{"name": "f", "parameters": {}}', ("", "", [("f", "{}")])),
        (
            "llama3",
            'Say {"name": "f", "parameters": {}}',
            ("", 'Say {"name": "f", "parameters": {}}', []),
        ),
        ("llama3", '\n\n{"name":"f","parameters":{}}', ("", "", [("f", "{}")])),
        ("llama3", '{"title": "f"}', ("", '{"title": "f"}', [])),
    ],
)
def test_other_families_parts(model_of, family, written, expected):
    assert parts(model_of(family), written, tools=TOOLS) == expected


def test_ordinary_tokens_that_spell_a_marker_are_text(model_of):
    model = model_of("qwen3")
    tokens = model.ids("<think>") + model.spelt("a</think>b") + model.ids("</think>")
    assert parts(model, tokens + model.spelt(CALL), tools=TOOLS) == ("a</think>b", CALL, [])


def test_without_tools_a_call_is_text(model_of):
    assert parts(model_of("qwen3"), f"<think>a</think>{CALL}") == ("a", CALL, [])


def test_a_format_that_begins_as_a_call_does_is_not_one(model_of):
    options = {"tools": TOOLS, "json_schema": record(name={"type": "string"})}
    assert parts(model_of("llama3"), '{"name": "f"}', **options) == ("", '{"name": "f"}', [])


@pytest.mark.parametrize(
    ("prefill", "written", "expected"),
    [
        ("<think>\nFirst", " this</think>So", (" this", "So", [])),
        ("It is", f" <think>{CALL}", ("", " <think>", CALLED)),
    ],
)
def test_a_continued_message_goes_on_in_its_part(model_of, prefill, written, expected):
    messages = [USER, {"role": "assistant", "content": prefill}]
    options = {"tools": TOOLS, "continue_final_message": True}
    assert parts(model_of("qwen3"), written, messages, **options) == expected


def test_a_stop_string_ends_only_the_text(model_of):
    model, options = model_of("qwen3"), {"tools": TOOLS, "stop": "END"}
    assert parts(model, f"<think>END</think>EN{CALL}", **options) == ("END", "EN", CALLED)
    answer = model.read(model.plan(**options), [*model.ids(f"<think>a</think>b END{CALL}"), END])
    assert (answer.text, answer.stop, called(answer)) == ("b ", "END", [])
    assert answer.finish_reason == pb.FINISH_REASON_STOP


@pytest.mark.parametrize(
    "family", ["qwen3", "qwen3 with no markers", "qwen3.5", "gemma4", "gpt-oss"]
)
@pytest.mark.parametrize("budget", [0, 7])
def test_the_budget_ends_the_reasoning_and_a_format_follows(model_of, family, budget):
    model = model_of(family)
    plan = model.plan(json_schema=DIGIT, reasoning_budget=budget)
    openings = {"qwen3.5": "", "gemma4": "<|channel>thought", "gpt-oss": ANALYSIS}
    guide, tokens = model.guide(plan), model.ids(openings.get(family, "<think>"))
    [z] = model.spelt("z")
    while z in (allowed := model.allowed(guide, tokens)):
        assert END not in allowed
        tokens.append(z)
    while (allowed := model.allowed(guide, tokens)) != [END]:
        tokens.append(max(set(allowed) - {END}))
    answer = model.read(plan, [*tokens, END])
    assert answer.reasoning == "z" * budget
    assert answer.text in list("0123456789")


@pytest.mark.parametrize(
    ("options", "budget", "skipped"),
    [
        ({"reasoning_effort": "low", "max_new_tokens": 9000}, 512, False),
        ({"reasoning_effort": "high", "max_new_tokens": 100}, 75, False),
        ({"reasoning_effort": "high", "model_defaults": True}, 8192, False),
        ({"reasoning_effort": "high", "reasoning_budget": 9}, 9, False),
        ({"reasoning_effort": "max"}, None, False),
        ({"reasoning_effort": "none"}, None, True),
        ({}, None, False),
    ],
)
def test_an_effort_is_a_budget(model_of, options, budget, skipped):
    model = model_of("qwen3")
    outline = model.plan(**options).bounds.outline
    assert (outline.reasoning_budget if outline.HasField("reasoning_budget") else None) == budget
    assert model.prompt([USER], **options).endswith("</think>\n\n") == skipped


def test_a_model_that_always_reasons_is_told_its_effort_and_held_to_none(model_of):
    model = model_of("gpt-oss")
    assert "Reasoning: high" in model.prompt([USER], reasoning_effort="xhigh")
    guide = model.guide(model.plan(reasoning_effort="none"))
    assert model.allowed(guide, model.ids(ANALYSIS)) == model.ids("<|end|>")


@pytest.mark.parametrize(
    ("family", "options", "written", "banned"),
    [
        ("qwen3", {"reasoning_budget": 3}, "<think></think>a", "<think>"),
        ("qwen3", {"reasoning_budget": 3}, "\n\n\n", "<think>"),
        ("qwen3", {"tools": TOOLS, "tool_choice": "none"}, "", "</tool_call>"),
        ("gpt-oss", {"tools": TOOLS}, "<|channel|>commentary<|message|>a", "<|channel|>"),
    ],
)
def test_text_cannot_get_around_a_limit(model_of, family, options, written, banned):
    model = model_of(family)
    allowed = model.allowed(model.guide(model.plan(**options)), model.ids(written))
    assert END in allowed
    assert model.ids(banned)[0] not in allowed


def test_a_forced_token_may_repeat(model_of):
    model = model_of("gpt-oss")
    plan = model.plan([USER, {"role": "assistant", "content": "Yes."}, USER])
    [channel] = model.ids("<|channel|>")
    rules = Rules(9, no_repeat_ngram_size=3, constraint=model.guide(plan))
    prompt = Sequence(plan.prompt.ids)
    assert channel in Rules(9, no_repeat_ngram_size=3).edits(prompt, 0).banned
    assert not rules.edits(prompt, len(plan.prompt.ids)).banned


def test_a_schema_that_falls_back_keeps_its_types(model_of):
    schema = record(zip={"type": "string"}, p={"$ref": "other.json"})
    values = {"zip": "94103", "n": "12", "sha": "12e4567"}
    written = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    call = f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"
    *_, calls = parts(model_of("qwen3 coder"), call, tools=[tool("f", schema)])
    assert calls == [("f", '{"zip": "94103", "n": 12, "sha": "12e4567"}')]


def test_free_text_has_no_mask(model_of):
    model = model_of("qwen3")
    guide, tokens = model.guide(model.plan(tools=TOOLS)), model.ids("<think></think>\n\nc d")
    assert [length for length in range(len(tokens)) if guide.mask(tokens[:length])] == [1, 2, 3]
    assert END not in model.allowed(guide, tokens[:3])


def test_an_answer_with_tools_cannot_end_in_its_reasoning(model_of):
    model = model_of("qwen3")
    allowed = model.allowed(model.guide(model.plan(tools=TOOLS)), model.ids("<think>a"))
    assert set(range(model.size)) - set(allowed) == {END}
    rules, [closing] = (
        Rules(9, constraint=model.guide(model.plan(tools=TOOLS))),
        model.ids("</think>"),
    )
    scores = torch.zeros(2, model.size)
    scores[:, END] = 3
    edits = [rules.edits(Sequence(model.ids(text)), 0) for text in ("<think>a", "<think></think>a")]
    apply_edits(ReferenceOps(), edits, [0, 0], scores)
    assert scores.argmax(1).tolist() == [closing, END]
    assert parts(model, "<think>\nnever closed <") == ("never closed <", "", [])


def test_a_guide_rolls_back_out_of_a_call(model_of):
    model = model_of("qwen3 with no markers")
    plan = model.plan(tools=TOOLS)
    texts = [CALL, "<think>a", f"x{CALL}"[:30], CALL[:9], f"{CALL}\n<tool_call>", ""]
    used = model.guide(plan)
    for tokens in map(model.ids, texts):
        assert used.mask(tokens) == used.fork().mask(tokens) == model.guide(plan).mask(tokens)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [tool("a b")]}, "has the name 'a b'"),
        ({"tools": TOOLS * 2}, r"tools\[1\] has the name 'f', as an earlier"),
        ({"tools": [tool("f", "{")]}, "parameters of the tool 'f' cannot be read"),
        ({"tools": [tool("f", [])]}, "must be a JSON object"),
        ({"tools": TOOLS, "tool_choice": "g"}, "names 'g', which is not among the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos does not work with tools"),
        ({"tools": TOOLS, "template_args": {"tools": []}}, "may not set 'tools'"),
        ({"tools": TOOLS, "tool_choice": "f", "continue_final_message": True}, "be continued"),
        ({"reasoning_effort": "some"}, "'some'; it must be one of none, minimal"),
    ],
)
def test_a_refusal_names_its_cause(model_of, options, words):
    with pytest.raises(RequestError, match=words):
        model_of("qwen3").plan(**options)
