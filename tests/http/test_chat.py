from functools import partial
from itertools import islice
from typing import Literal

import pydantic
import pytest

MESSAGES = [{"role": "system", "content": "a dog"}, {"role": "user", "content": "the cat\nsat"}]


@pytest.fixture
def chat(api):
    return partial(api.chat.completions.create, model="org/tiny", messages=MESSAGES)


def test_a_chat_gives_the_grpc_answer(chat, grpc_client):
    answer = chat(max_completion_tokens=12, n=2, seed=4)
    expected = grpc_client.generate(MESSAGES, max_new_tokens=12, num_sequences=2, seed=4)
    messages = [(choice.message.role, choice.message.content) for choice in answer.choices]
    assert messages == [("assistant", output.text) for output in expected.outputs]
    assert answer.object == "chat.completion"
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens


def test_a_developer_is_the_system_and_parts_are_lines(chat):
    parts = [{"type": "text", "text": text} for text in ("the cat", "sat")]
    messages = [{"role": "developer", "content": "a dog"}, {"role": "user", "content": parts}]
    run = partial(chat, max_tokens=4, temperature=0, logprobs=True)
    assert run(messages=messages).choices == run().choices


def test_an_answer_can_be_sent_back_as_it_came(chat, grpc_client):
    message = chat(max_tokens=4).choices[0].message
    plain = [*MESSAGES, {"role": "assistant", "content": message.content}]
    usage = chat(messages=[*MESSAGES, message.model_dump()], max_tokens=1).usage
    assert usage.prompt_tokens == len(grpc_client.tokenize(plain))


def test_so_can_an_answer_that_the_library_has_parsed(chat):
    said = {"role": "assistant", "content": '{"a": 1}'}
    plain, parsed = (
        chat(messages=[*MESSAGES, message], max_tokens=2, seed=1).choices
        for message in (said, said | {"parsed": {"a": 1}})
    )
    assert parsed == plain


def test_template_arguments_reach_the_template(chat):
    plain = chat(max_tokens=1).usage.prompt_tokens
    opened = chat(max_tokens=1, extra_body={"chat_template_kwargs": {"opening": "the cat"}})
    assert opened.usage.prompt_tokens > plain


def test_logprobs_name_each_token_and_its_rivals(chat, grpc_client):
    (choice,) = chat(max_tokens=12, seed=2, logprobs=True, top_logprobs=3).choices
    (output,) = grpc_client.generate(MESSAGES, max_new_tokens=12, seed=2, logprobs=3).outputs
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == list(output.logprobs)
    rivals = [[rival.logprob for rival in entry.top_logprobs] for entry in entries]
    assert rivals == [list(each.values()) for each in output.alternatives]
    whole = [entry for entry in entries if not entry.token.startswith("bytes:")]
    assert 0 < len(whole) < len(entries)
    assert all(bytes(entry.bytes).decode() == entry.token for entry in whole)


def test_the_library_adds_a_stream_up_to_the_whole_answer(api, chat):
    settings = {"max_tokens": 20, "n": 2, "seed": 9, "logprobs": True}
    with api.chat.completions.stream(
        model="org/tiny", messages=MESSAGES, stream_options={"include_usage": True}, **settings
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = chat(**settings)
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert (ours.finish_reason, ours.logprobs) == (theirs.finish_reason, theirs.logprobs)


def test_with_no_limit_a_chat_goes_past_the_grpc_default(chat):
    with chat(stream=True, logprobs=True, extra_body={"ignore_eos": True}) as stream:
        tokens = (entry for chunk in stream for entry in chunk.choices[0].logprobs.content)
        assert len(list(islice(tokens, 300))) == 300


def test_the_library_parses_an_answer_into_its_model(api):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "日本語"]
        legs: int = pydantic.Field(ge=2, le=8)

    answer = api.chat.completions.parse(
        model="org/tiny", messages=MESSAGES, response_format=Pet, n=4, seed=0
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Pet] * 4


def test_the_other_formats(chat):
    def content(**settings):
        return chat(max_tokens=8, seed=0, **settings).choices[0].message.content

    assert content(response_format={"type": "json_object"}).startswith("{")
    assert content(response_format={"type": "text"}) == content()
    assert content(extra_body={"regex": "cat|dog"}) in ("cat", "dog")
