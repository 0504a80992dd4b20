import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tests.support.processes import SMOLLM2
from tokenloom.client.requests import chat_message
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.padding import strip_padding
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
def smollm2():
    folder = fetch(ModelSource.parse(SMOLLM2), weights=False)
    return Encoder(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=["sentencepiece", "smollm2"])
def pair(request):
    return request.getfixturevalue(request.param)


def encode(encoder, messages, **arguments):
    response = encoder.encode([EncodeItem(chat=chat_message(messages, arguments))])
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
