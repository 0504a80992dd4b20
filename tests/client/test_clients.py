import asyncio
import pickle
import subprocess
import sys

import grpc
import pytest

from tokenloom import AsyncClient, Client, TokenloomError
from tokenloom.client.chats import chat_message

SIX = {"max_new_tokens": 6, "ignore_eos": True}


class Blocking:
    """Drives an AsyncClient like a Client, so that one set of tests holds both."""

    def __init__(self, runner, client):
        self._runner, self._client = runner, client

    def stream(self, *arguments, **options):
        async def collect():
            return [delta async for delta in self._client.stream(*arguments, **options)]

        return self._runner.run(collect())

    def __getattr__(self, name):
        return lambda *a, **k: self._runner.run(getattr(self._client, name)(*a, **k))


@pytest.fixture(params=["sync", "asyncio"])
def client(request, tiny_service):
    async def connect():
        return AsyncClient(tiny_service)

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        sync = request.param == "sync"
        client = Client(tiny_service) if sync else Blocking(runner, runner.run(connect()))
        yield client
        client.close()


def test_one_prompt_or_a_list_as_text_or_ids(client):
    answer = client.generate("the cat", **SIX)
    assert (len(answer.token_ids), answer.finish_reason) == (6, "length")
    assert answer.text == client.detokenize(answer.token_ids)
    ids = client.tokenize("the cat")
    assert answer.usage.prompt_tokens == len(ids)
    assert client.generate(ids, **SIX).outputs == answer.outputs
    listed = client.generate(["a dog", ids], **SIX)
    assert [each.prompt_index for each in listed] == [0, 1]
    assert listed[1].outputs == answer.outputs != listed[0].outputs
    assert client.generate([]) == list(client.stream([])) == []


def test_a_stream_adds_up_to_the_answer(client):
    answers = client.generate(["the cat", "a dog"], **SIX)
    assert "".join(delta.text for delta in client.stream("the cat", **SIX)) == answers[0].text
    deltas = list(client.stream(["the cat", "a dog"], **SIX))
    for index, answer in enumerate(answers):
        assert "".join(d.text for d in deltas if d.prompt_index == index) == answer.text


def test_lists_longer_than_a_call_allows(client):
    texts = [str(number) for number in range(1100)]
    assert client.detokenize(client.tokenize(texts)) == texts
    answers = client.generate(texts, max_new_tokens=1)
    assert [answer.prompt_index for answer in answers] == list(range(1100))
    streamed = {d.prompt_index: d.token_ids for d in client.stream(texts, max_new_tokens=1)}
    assert streamed == {answer.prompt_index: answer.token_ids for answer in answers}


def test_a_list_with_more_samples_than_the_backlog_holds(client):
    settings = {"num_sequences": 128, "max_new_tokens": 1}
    assert sum(len(each.outputs) for each in client.generate(["a"] * 40, **settings)) == 5120
    assert sum(len(each.outputs) for each in client.stream(["a"] * 40, **settings)) == 5120


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_a_failed_prompt_raises_or_is_returned_in_place(client, method):
    call = getattr(client, method)
    with pytest.raises(TokenloomError, match=r"INVALID_ARGUMENT \(prompt 1\): .*999") as caught:
        list(call(["the", [999]], **SIX))
    assert pickle.loads(pickle.dumps(caught.value)).prompt_index == 1
    results = list(call(["the", [999]], raise_errors=False, **SIX))
    assert [result.prompt_index for result in results if result.error] == [1]
    assert sum(len(result.token_ids) for result in results) == 6


def test_content_may_be_parts_of_text_and_of_nothing_else():
    def chat(content):
        return chat_message([{"role": "user", "content": content}], {})

    assert chat([{"type": "text", "text": each} for each in "ab"]) == chat("a\nb")
    with pytest.raises(TokenloomError, match=r"only text, .* has \{'type': 'image_url'"):
        chat([{"type": "image_url", "image_url": {"url": "data:,"}}])


def test_mistakes_are_named(client):
    with pytest.raises(TokenloomError, match="max_new_tokens cannot be -1"):
        client.generate("a", max_new_tokens=-1)
    with pytest.raises(TokenloomError, match="messages cannot be"):
        client.generate([{"role": "user", "content": "a"}, "b"])
    with pytest.raises(TokenloomError, match="template_args applies only to chats"):
        client.generate("a", template_args={"b": 1})
    with pytest.raises(TypeError, match="max_tokens"):
        client.generate("a", max_tokens=1)
    with pytest.raises(TypeError, match="bytes"):
        client.generate([b"a"])
    with pytest.raises(TokenloomError) as caught:
        list(client.stream("a", model="other"))
    assert caught.value.code is grpc.StatusCode.NOT_FOUND
    with pytest.raises(TokenloomError, match="DEADLINE_EXCEEDED"):
        client.generate(["a"], max_new_tokens=400_000, ignore_eos=True, timeout=0.2)


def test_any_timeout_means_what_it_says(client):
    assert client.generate("a", timeout=float("inf"), **SIX).usage
    for _ in range(20):
        with pytest.raises(TokenloomError, match="DEADLINE_EXCEEDED"):
            list(client.stream(["a"] * 50, max_new_tokens=9999, ignore_eos=True, timeout=0.003))


def test_list_models(client):
    (model,) = client.list_models()
    assert (model.name, model.workers, model.exact) == ("tiny", 1, True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("from tokenloom import Client, AsyncClient", "numpy redis torch tokenizers click rich"),
        ("import tokenloom_gateway.app, tokenloom_tokenizer.service", "torch transformers"),
        ("import tokenloom.cli.generate, tokenloom.cli.serve, tokenloom.cli.roles", "torch numpy"),
    ],
)
def test_heavy_modules_stay_out(statement, absent):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpc" in loaded
    assert not set(loaded) & set(absent.split())
