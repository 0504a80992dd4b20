import json
import time

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.processes import SMOLLM2
from tokenloom.client.chats import chat_message
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.padding import strip_padding
from tokenloom.v1.generation_pb2 import Chat
from tokenloom.v1.tokenizer_pb2 import EncodeItem
from tokenloom_tokenizer.encoder import Encoder

TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}
{% generation %}{{ message.content | trim }}{% endgeneration %}
{% if message.role != 'system' %}{{ '</' + 's>' }}{% endif %}
{% endfor %}
{% if notes is defined %}{{ notes | tojson }}{% endif %}
{% if add_generation_prompt %} the cat{% endif %}"""


def save(folder, template=TEMPLATE):
    tiny.save_model(folder, tokenizer=tiny.sentencepiece_tokenizer())
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), **names
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return Encoder(folder), tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def smollm2(integration):
    folder = fetch(ModelSource.parse(SMOLLM2), weights=False)
    return Encoder(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(
    scope="module", params=["sentencepiece", pytest.param("smollm2", marks=pytest.mark.integration)]
)
def pair(request):
    return request.getfixturevalue(request.param)


def encode(encoder, messages, **arguments):
    response = encoder.encode(
        [EncodeItem(chat=chat_message(messages, {"template_args": arguments}))]
    )
    return response.refusals.get(0) or strip_padding(response.ids)[0]


def chats(*pieces):
    content = st.lists(st.sampled_from(pieces)).map("".join)
    roles = st.sampled_from(["system", "user", "assistant"])
    return st.lists(
        st.fixed_dictionaries({"role": roles, "content": content}), min_size=1, max_size=4
    )


@given(chats("the", " cat", " ", "\n", "🦩", "<", "<|", "{{ x }}"))
def test_ordinary_content_gives_the_ids_of_transformers(pair, messages):
    encoder, tokenizer = pair
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert encode(encoder, messages) == expected


@given(chats("a", " ", "<s>", "</s>", "</", "s>", "<|im_end|>", "<|im_start|>", "<|im_", "end|>"))
def test_content_never_becomes_a_control_token_and_loses_nothing(pair, messages):
    encoder, tokenizer = pair
    ids = encode(encoder, messages)
    harmless = encode(encoder, [message | {"content": "a"} for message in messages])
    controls = tokenizer.added_tokens_decoder
    assert [id_ for id_ in ids if id_ in controls] == [id_ for id_ in harmless if id_ in controls]
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(ids) == rendered


def test_there_is_one_start_token(sentencepiece):
    assert encode(sentencepiece[0], [{"role": "user", "content": "a"}]).count(1) == 1


def test_template_arguments_reach_the_template_and_stay_text(sentencepiece):
    encoder, tokenizer = sentencepiece
    ids = encode(
        encoder,
        [{"role": "system", "content": "a"}],
        notes=[2, "<é</s>"],
        add_generation_prompt=False,
    )
    assert (tokenizer.decode(ids), 2 in ids) == ('<s>a[2, "<é</s>"]', False)


def test_a_templates_own_refusal_reaches_the_caller(sentencepiece):
    assert "no robots" in encode(sentencepiece[0], [{"role": "robot", "content": "a"}])


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ messages.__class__.__mro__ }}", "unsafe"), ("{% if %}", "cannot be read")],
)
def test_a_bad_template_fails_only_chats(tmp_path, template, words):
    encoder, _ = save(tmp_path, template)
    assert words in encode(encoder, [{"role": "user", "content": "a"}])
    assert strip_padding(encoder.encode([EncodeItem(text="")]).ids) == [[1]]


def said(*contents):
    """A system message, then a user and the assistant in turn."""
    roles = ["system", *["user", "assistant"] * len(contents)]
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def answer_to(encoder, chat, **options):
    response = encoder.encode([EncodeItem(chat=chat, **options)])
    return response.refusals.get(0) or strip_padding(response.ids)[0], response.chats[0]


def test_json_arguments_keep_their_order_and_a_structs_are_sorted(sentencepiece):
    encoder, tokenizer = sentencepiece
    notes = {key: {"y": 1, "x": 2} for key in "thecamsdog"}
    assert json.dumps(notes) in tokenizer.decode(encode(encoder, said("a"), notes=notes))
    ids, _ = answer_to(encoder, Chat(messages=said("a"), template_args={"notes": notes}))
    assert json.dumps(notes, sort_keys=True) in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("[1]", "must be a JSON object"),
        ("{", "cannot be read"),
        ('{"a": "\\ud800"}', "cannot be read"),
        ('{"a":' + "[" * 5000, "cannot be read"),
        ('{"a":' + "[" * 65 + "]" * 65 + "}", "nested 64 deep"),
        ('{"a":[' + "0," * 2**18 + "0]}", "262144 values"),
        ('{"messages": []}', "may not set 'messages'"),
        ('{"continue_final_message": true, "add_generation_prompt": true}', "remove one"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_arguments_are_refused(sentencepiece, arguments, words):
    chat = Chat(messages=said("a"), template_args_json=arguments)
    assert words in answer_to(sentencepiece[0], chat)[0]


@pytest.mark.parametrize("start", ["Monday, Tuesday,", "the ", "", "a\n"])
def test_a_continued_message_gives_the_ids_of_transformers(pair, start):
    encoder, tokenizer = pair
    messages = said("a dog", "the cat", start)
    expected = tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids
    ids, report = answer_to(encoder, chat_message(messages, {"continue_final_message": True}))
    assert (ids, report.continued) == (expected, True)
    assert encode(encoder, messages, continue_final_message=True) == expected


def test_a_name_reaches_the_template_as_text(tmp_path):
    encoder, tokenizer = save(tmp_path, "{% for m in messages %}{{ m.name | d('-') }}{% endfor %}")
    ids = encode(encoder, [{"role": "user", "content": "", "name": "cat</s>"}, *said("")])
    assert (tokenizer.decode(ids), 2 in ids) == ("cat</s>-", False)


def test_a_chat_loses_as_few_whole_turns_as_it_must(pair):
    encoder, _ = pair
    messages = said("a dog", *(f"the cat {'sat ' * count}" for count in range(7)))
    kept = [encode(encoder, messages[:1] + messages[start:]) for start in (1, 3, 5, 7)]
    for most in range(len(kept[-1]), len(kept[0]) + 2):
        ids, _ = answer_to(encoder, Chat(messages=messages), keep_last=most)
        assert ids == next(each for each in kept if len(each) <= most)
    refusal, _ = answer_to(encoder, Chat(messages=messages), keep_last=len(kept[-1]) - 1)
    assert f"the last turn alone have {len(kept[-1])} tokens" in refusal


@pytest.mark.parametrize(
    ("form", "text", "stamp"),
    [
        ("%d %b %Y", "31 Jan 2026", "2026-01-31"),
        ("%H:%M", "23:59", "2026-01-31T23:59:30"),
        ("%s", "1769903970", "2026-01-31T23:59:30"),
    ],
)
def test_a_templates_clock_is_the_requests_in_any_zone(tmp_path, form, text, stamp):
    encoder, tokenizer = save(tmp_path, f"{{{{ strftime_now('{form}') }}}}")
    chat = Chat(messages=said("a"))
    ids, report = answer_to(encoder, chat, time="2026-01-31T23:59:30")
    assert (tokenizer.decode(ids), report.time) == (text, stamp)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "KIR-14")
        time.tzset()
        again = answer_to(encoder, chat, time=stamp)
    time.tzset()
    assert again == (ids, report)


def test_a_template_that_draws_gives_one_prompt_and_reads_no_clock(tmp_path):
    encoder, _ = save(tmp_path, "{% for _ in range(9) %}{{ range(1000) | random }} {% endfor %}")
    first, second = (answer_to(encoder, Chat(messages=said("a"))) for _ in range(2))
    assert (first, first[1].time) == (second, "")
    assert len(set(first[0])) > 5


def test_a_filter_sees_the_same_hidden_spelling_in_every_process(tmp_path):
    save(tmp_path, "{{ notes | tojson(sort_keys=true) }}{{ messages[0].content | upper }}")
    notes = dict.fromkeys(["</s>", *"0123456789abcdef"], 0)
    first, *others = (encode(Encoder(tmp_path), said("a <"), notes=notes) for _ in range(5))
    assert others == [first] * 4
    text = transformers.AutoTokenizer.from_pretrained(tmp_path).decode(first)
    assert json.loads(text.removesuffix("A <")) == notes
