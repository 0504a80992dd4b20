"""What decoding settings do and refuse, on a tiny model."""

import math

import pytest

from tokenloom import Client, TokenloomError

TEN = {"max_new_tokens": 10, "ignore_eos": True}


@pytest.fixture
def client(tiny_service):
    with Client(tiny_service) as client:
        yield client


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"temperature": -1}, "temperature is -1.*at least 0"),
        ({"temperature": math.inf}, "temperature is inf"),
        ({"top_p": 0}, "top_p is 0.*1 turns it off"),
        ({"top_p": 1.5}, "top_p is 1.5.*0 to 1"),
        ({"min_p": math.nan}, "min_p is nan"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0.*1 turns it off"),
        ({"frequency_penalty": 3}, "frequency_penalty is 3.*-2 to 2"),
        ({"num_sequences": 0}, "num_sequences is 0"),
        ({"num_sequences": 129}, "num_sequences is 129.*128"),
        ({"num_sequences": 2, "temperature": 0}, "all be the same; raise temperature"),
        ({"num_sequences": 2, "top_k": 1}, "all be the same; raise top_k"),
        ({"num_beams": 65}, "num_beams is 65.*64"),
        ({"num_beams": 2, "temperature": 0.5}, "temperature is 0.5.*does not sample"),
        ({"num_beams": 2, "top_k": 5}, "top_k is 5.*does not sample"),
        ({"num_beams": 2, "stop": "x"}, "stop strings.*stop_token_ids"),
        ({"num_beams": 2, "num_sequences": 3}, "raise num_beams"),
        ({"num_beams": 2, "max_new_tokens": 0}, "only scores"),
        ({"num_beams": 64, "max_new_tokens": 499_000}, "KV cache"),
        ({"length_penalty": 2}, "length_penalty applies only to beam search"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens is 5"),
        ({"min_new_tokens": 500_000}, "min_new_tokens 500000.*context of 500000"),
        ({"stop": ["a", ""]}, r"stop\[1\] is empty"),
        ({"stop": ["a"] * 33}, "33 strings; the limit is 32"),
        ({"stop_token_ids": [403]}, "stop_token_ids holds token id 403"),
        ({"no_repeat_ngram_size": 65}, "no_repeat_ngram_size is 65.*0 to 64"),
        ({"logprobs": 21}, "logprobs is 21.*20"),
    ],
    ids=str,
)
def test_refusals_say_how_to_mend_the_request(client, settings, words):
    with pytest.raises(TokenloomError, match=f"INVALID_ARGUMENT: .*{words}"):
        client.generate("the", timeout=60, **settings)


def test_the_ends_of_each_range_are_accepted(client):
    for settings in [
        {"repetition_penalty": 0.01, "presence_penalty": -2, "logprobs": 20},
        {"temperature": 3e38, "top_k": 2**32 - 1, "min_p": 1, "no_repeat_ngram_size": 64},
        {"num_beams": 64, "num_sequences": 64, "length_penalty": -10, "top_p": 1, "seed": 3},
        {"num_sequences": 128, "top_p": 0.5},
    ]:
        outputs = client.generate("the", **TEN, **settings).outputs
        assert [len(o.token_ids) for o in outputs] == [10] * settings.get("num_sequences", 1)


def test_samples_differ_and_each_is_the_same_however_many_there_are(client):
    five = client.generate("the", seed=0, num_sequences=5, logprobs=1, **TEN)
    assert len({tuple(output.token_ids) for output in five.outputs}) == 5
    assert five.usage.generated_tokens == 50
    for count in (1, 2):
        fewer = client.generate("the", seed=0, num_sequences=count, logprobs=1, **TEN)
        assert fewer.outputs == five.outputs[:count]


def test_a_drawn_seed_is_reported_and_repeats_the_answer(client):
    first, second = client.generate(["the"] * 2, temperature=1, **TEN)
    assert first.seed != second.seed
    assert first.seed < 2**53
    assert client.generate("the", seed=first.seed, **TEN).outputs == first.outputs
    assert client.generate("the", **TEN).seed is None


def test_beams_stream_what_they_agree_on(client):
    settings = {"num_beams": 3, "num_sequences": 2, "max_new_tokens": 300, "ignore_eos": True}
    parts = [output for delta in client.stream("the", **settings) for output in delta.outputs]
    assert not parts[0].finish_reason
    for whole in client.generate("the", **settings).outputs:
        mine = [part for part in parts if part.index == whole.index]
        assert [token for part in mine for token in part.token_ids] == whole.token_ids
        assert ("".join(part.text for part in mine), mine[-1].score) == (whole.text, whole.score)


def test_each_sample_ends_at_its_own_stop_and_is_freed(client):
    settings = {"num_sequences": 4, "seed": 1, "ignore_eos": True, "logprobs": 1}
    whole = client.generate("the", max_new_tokens=2000, **settings)
    stopped = client.generate("the", max_new_tokens=400_000, stop="t", timeout=60, **settings)
    for short, long in zip(stopped.outputs, whole.outputs, strict=True):
        assert (short.text, short.finish_reason) == (long.text.partition("t")[0], "stop")
        count = len(short.token_ids)
        assert (short.logprobs, short.alternatives) == (
            long.logprobs[:count],
            long.alternatives[:count],
        )


def test_banning_every_token_fails_that_request_alone(client):
    prompts = [list(range(403)), [5]]
    banned, other = client.generate(prompts, no_repeat_ngram_size=1, raise_errors=False, **TEN)
    assert "every token is banned" in banned.error.message
    assert len(other.token_ids) == 10


def test_usage_tells_what_the_cache_saved(client):
    prompt = list(range(200, 240))
    first = client.generate(prompt, max_new_tokens=30, ignore_eos=True)
    second = client.generate([*prompt, *first.token_ids, 9], max_new_tokens=1)
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 69)
    scores = client.score(["a", "b", "c"], context="Q" * 100)
    assert (scores.usage.prompt_tokens, scores.usage.cached_tokens) == (303, 2 * 96)


def test_score_refuses_what_does_not_fit(client):
    with pytest.raises(TokenloomError, match=r"texts\[1\] has 500000 tokens.*500000; set stride"):
        client.score(["a", "Q" * 500_000])
    for stride in (0, 500_000):
        with pytest.raises(
            TokenloomError, match=f"stride is {stride}; it must be from 1 to 499999"
        ):
            client.score("a", stride=stride)
    with pytest.raises(TokenloomError, match="limit of 16384"):
        client.score("Q" * 520_000, stride=1)


def test_a_model_with_no_template_says_so_and_spares_its_neighbour(client):
    prompts = [[{"role": "user", "content": "hi"}], "the"]
    chat, text = client.generate(prompts, raise_errors=False, **TEN)
    assert chat.error.code.name == "INVALID_ARGUMENT"
    assert "no chat template" in chat.error.message
    assert len(text.token_ids) == 10
    with pytest.raises(TokenloomError, match=r"messages\[0\].role is empty"):
        client.generate([{"content": "hi"}])
