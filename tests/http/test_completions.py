"""The gRPC answer is the specification."""

import json
from functools import partial
from statistics import fmean

import pytest

PROMPTS = ["the cat sat", "a dog 🦩 walked over", ""]


@pytest.fixture
def complete(api):
    return partial(api.completions.create, model="org/tiny")


def joined(chunks, index):
    parts = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [bool(part.finish_reason) for part in parts] == [False] * (len(parts) - 1) + [True]
    columns = [part.logprobs.model_dump() for part in parts]
    logprobs = {name: [value for each in columns for value in each[name]] for name in columns[0]}
    text, reason = "".join(part.text for part in parts), parts[-1].finish_reason
    return {"index": index, "text": text, "finish_reason": reason, "logprobs": logprobs}


def test_the_defaults_are_16_tokens_at_temperature_1(complete, grpc_client):
    answer = complete(prompt="the cat", seed=3)
    expected = grpc_client.generate("the cat", max_new_tokens=16, temperature=1, seed=3)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (expected.text, "length", None)
    assert (answer.object, answer.model) == ("text_completion", "org/tiny")
    assert (answer.id, answer.system_fingerprint) == (
        f"cmpl-{answer._request_id}",
        expected.fingerprint,
    )
    assert len({complete(prompt="the cat").choices[0].text for _ in range(3)}) > 1


@pytest.mark.parametrize("as_ids", [False, True])
def test_choices_come_by_prompt_and_then_by_sample(complete, grpc_client, as_ids):
    prompts = grpc_client.tokenize(PROMPTS) if as_ids else PROMPTS
    answer = complete(prompt=prompts, n=2, seed=0, max_tokens=5)
    expected = grpc_client.generate(PROMPTS, num_sequences=2, seed=0, max_new_tokens=5)
    texts = [output.text for each in expected for output in each.outputs]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
    given = sum(each.usage.prompt_tokens for each in expected)
    made = sum(each.usage.generated_tokens for each in expected)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (given, made)
    assert usage.total_tokens == given + made


@pytest.mark.parametrize(
    ("parameters", "fields"),
    [
        ({"top_p": 0.5, "temperature": 0.7, "seed": -1}, {"seed": 2**64 - 1}),
        ({"temperature": 0, "presence_penalty": -2, "frequency_penalty": -1}, {}),
        ({"top_k": 3, "min_p": 0.01, "seed": 1, "repetition_penalty": 0.2}, {}),
        ({"num_beams": 3, "length_penalty": 2, "no_repeat_ngram_size": 1}, {}),
        ({"truncate_prompt_tokens": 1, "temperature": 0}, {}),
    ],
)
def test_settings_reach_the_model(complete, grpc_client, parameters, fields):
    expected = grpc_client.generate("the cat sat", max_new_tokens=16, **parameters | fields)
    assert complete(prompt="the cat sat", extra_body=parameters).choices[0].text == expected.text


def test_a_stop_string_ends_the_text_before_it(complete):
    run = partial(complete, prompt="the cat", seed=5, max_tokens=40)
    whole = run().choices[0].text
    stop = next(letter for letter in whole[5:] if letter.isalpha() and letter.isascii())
    for given in (stop, ["never this", stop]):
        (choice,) = run(stop=given).choices
        assert (choice.text, choice.finish_reason) == (whole.partition(stop)[0], "stop")


def test_echo_gives_the_prompt_with_its_tokens_and_their_places(complete, grpc_client):
    prompt = "the cat 🦩 sat"
    (choice,) = complete(prompt=prompt, echo=True, logprobs=2, max_tokens=0).choices
    score = grpc_client.generate(prompt, max_new_tokens=0, prompt_logprobs=2).prompt_score
    columns = choice.logprobs
    assert choice.text == prompt
    assert columns.token_logprobs == [None, *score.logprobs]
    flamingo = [f"bytes:\\x{byte:02x}" for byte in "🦩".encode()]
    assert columns.tokens == ["<s>", " the", " cat", " ", *flamingo, " sat"]
    assert columns.text_offset == [0, 0, 3, 7, 8, 8, 8, 8, 9]
    assert columns.top_logprobs[0] is None
    for top, best, logprob in zip(
        columns.top_logprobs[1:], score.alternatives, score.logprobs, strict=True
    ):
        assert {*top.values()} == {*best.values(), logprob}


def test_a_stream_adds_up_to_the_whole_answer(complete):
    run = partial(complete, prompt=PROMPTS, n=2, seed=1, echo=True, logprobs=1, stop=["at", "zz"])
    whole = run()
    *chunks, last = run(stream=True, stream_options={"include_usage": True})
    assert [joined(chunks, index) for index in range(6)] == whole.model_dump()["choices"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_the_request_that_lm_eval_scores_with(web, grpc_client):
    """It drops the last position, and calls a token greedy if its float is the top one."""
    context = grpc_client.tokenize("the cat")
    greedy = grpc_client.generate(context, max_new_tokens=3, ignore_eos=True).token_ids
    prompts = [context + greedy, [*context, greedy[0] ^ 1]]
    body = {"model": "org/tiny", "prompt": prompts, "temperature": 0, "max_tokens": 1}
    body |= {"logprobs": 1, "seed": 1234, "echo": True}
    choices = web.post("/v1/completions", json=body).json()["choices"]
    for choice, prompt, is_greedy in zip(choices, prompts, (True, False), strict=True):
        logprobs, tops = (choice["logprobs"][name] for name in ("token_logprobs", "top_logprobs"))
        assert (logprobs[0], len(logprobs), len(tops)) == (None, len(prompt) + 1, len(prompt) + 1)
        best = [max(top.values()) for top in tops[len(context) : -1]]
        assert (best == logprobs[len(context) : -1]) == is_greedy


def test_the_end_token_has_a_position(complete, grpc_client):
    draws = grpc_client.generate("a", temperature=99, seed=1, num_sequences=128, max_new_tokens=8)
    ended = next(out for out in draws.outputs if out.finish_reason == "eos")
    answer = complete(prompt="a", temperature=99, seed=1, n=128, max_tokens=8, logprobs=0)
    choice = answer.choices[ended.index]
    assert (choice.finish_reason, choice.logprobs.tokens[-1]) == ("stop", "</s>")
    assert len(choice.logprobs.token_logprobs) == len(ended.token_ids)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": "the cat", "max_tokens": 30}),
        (
            "chat/completions",
            {
                "messages": [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}],
                "max_completion_tokens": 30,
            },
        ),
    ],
)
def test_the_requests_that_guidellm_loads_with(web, path, body):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body |= {"model": "org/tiny", "stream": True, "stream_options": options}
    response = web.post(f"/v1/{path}", json=body | {"stop": None, "ignore_eos": True})
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    counts = [
        json.loads(each.removeprefix("data: "))["usage"]["completion_tokens"] for each in events
    ]
    assert counts == sorted(counts)
    assert counts[-2:] == [30, 30]


def test_best_of_gives_the_likeliest_samples_and_counts_them_all(web):
    body = {"prompt": "the", "max_tokens": 5, "seed": 2, "logprobs": 0}
    every = web.post("/v1/completions", json=body | {"n": 6}).json()
    best = web.post("/v1/completions", json=body | {"n": 2, "best_of": 6}).json()
    ranked = sorted(every["choices"], key=lambda c: -fmean(c["logprobs"]["token_logprobs"]))
    assert [each["text"] for each in best["choices"]] == [each["text"] for each in ranked[:2]]
    assert best["usage"]["completion_tokens"] == every["usage"]["completion_tokens"]


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_p": 0}, {"top_k": 1}])
def test_several_greedy_choices_are_all_the_greedy_answer(api, grpc_client, greedy):
    expected = grpc_client.generate("the", max_new_tokens=5).text
    options = {"model": "org/tiny", "prompt": "the", "max_tokens": 5, "n": 3, "extra_body": greedy}
    assert [choice.text for choice in api.completions.create(**options).choices] == [expected] * 3
    texts = ["", "", ""]
    for chunk in api.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [expected] * 3


def test_top_k_below_zero_is_off_and_logit_bias_is_that_of_grpc(api, grpc_client):
    options = {"model": "org/tiny", "prompt": "the", "max_tokens": 8, "seed": 1}
    answer = api.completions.create(**options, logit_bias={"300": 6}, extra_body={"top_k": -1})
    expected = grpc_client.generate("the", max_new_tokens=8, seed=1, logit_bias={300: 6})
    assert answer.choices[0].text == expected.text
    assert 300 in expected.token_ids
