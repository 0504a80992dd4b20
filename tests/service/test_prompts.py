"""What decides a prompt and its settings, through the whole service."""

import http.client
import json
from datetime import UTC, datetime
from functools import partial

import grpc
import pytest

from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.processes import free_port
from tokenloom import TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

TEMPLATE = (
    "<s>{% if dated %}{{ strftime_now('%Y %m %d') }}{% endif %}{{ extra | d('') | tojson }}"
    "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>{% endif %}"
)
USER = {"role": "user", "content": "the cat"}
DATED = {"template_args": {"dated": True}, "max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, integration):
    """Without keys. Its checkpoint samples from one token, and penalises repeats."""
    folder = tmp_path_factory.mktemp("prompts")
    tiny.save_model(folder, tokenizer=tiny.sentencepiece_tokenizer())
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    sampling = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "max_new_tokens": 7}
    tiny.edit_json(folder / "generation_config.json", **sampling)
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        cluster.worker()
        gateway = cluster.gateway("--http-port", port := free_port())
        gateway.http_port, gateway.client = port, cluster.client(gateway)
        yield gateway


def post(gateway, path, host="127.0.0.1", **body):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.http_port, 60, (host, 0))
    connection.request("POST", f"/v1/{path}", json.dumps(body))
    answer = json.load(connection.getresponse())
    connection.close()
    return answer


def test_http_takes_the_checkpoints_sampling_settings_and_grpc_only_if_asked(gateway):
    def texts(**body):
        body |= {"prompt": "the", "max_tokens": 40, "ignore_eos": True}
        return [choice["text"] for choice in post(gateway, "completions", **body)["choices"]]

    def greedy(**options):
        return gateway.client.generate("the", max_new_tokens=40, ignore_eos=True, **options).text

    assert texts() * 2 == texts(n=2) == [greedy(repetition_penalty=5)] * 2
    assert texts(repetition_penalty=1) == [greedy()] != texts()
    assert [greedy(model_defaults=True)] == texts()
    assert texts(top_k=0, seed=1) != texts()


def test_each_host_has_its_own_cache_and_a_salt_names_one_to_share(gateway):
    def cached(host, **body):
        usage = post(gateway, "completions", host, prompt=prompt, max_tokens=1, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    prompt, hosts = list(range(100, 150)), ["127.0.0.1", "127.0.0.2"]
    assert [cached(host) for host in hosts * 2] == [0, 0, 48, 48]
    assert [cached(host, cache_salt="team") for host in hosts] == [0, 48]
    for salt, expected in (None, 48), ("team", 48), ("another", 0):
        answer = gateway.client.generate(prompt, max_new_tokens=1, cache_salt=salt)
        assert answer.usage.cached_tokens == expected


def test_a_score_has_the_cache_of_its_salt(gateway):
    def cached(salt):
        return gateway.client.score(["a"], context="the cat " * 20, cache_salt=salt).usage

    assert [cached(salt).cached_tokens > 0 for salt in "aab"] == [False, True, False]


def test_template_arguments_keep_the_callers_order_over_http(gateway):
    options = {"max_new_tokens": 4, "top_k": 1, "repetition_penalty": 5, "logprobs": 0}
    for extra in {"b": 1, "a": 2}, {"a": 2, "b": 1}:
        body = {"messages": [USER], "chat_template_kwargs": {"extra": extra}, "logprobs": True}
        choice = post(gateway, "chat/completions", max_tokens=4, **body)["choices"][0]
        ids = gateway.client.tokenize([USER], template_args={"extra": extra})
        assert json.dumps(extra) in gateway.client.detokenize(ids)
        expected = gateway.client.generate(ids, **options).outputs[0].logprobs
        assert [each["logprob"] for each in choice["logprobs"]["content"]] == expected


def test_a_date_that_a_template_reads_is_part_of_the_fingerprint(gateway):
    client, before = gateway.client, datetime.now(UTC).date()
    plain = client.generate([USER], max_new_tokens=1).fingerprint
    workers, _, date = client.generate([USER], **DATED).fingerprint.partition("@")
    assert workers == plain
    assert str(before) <= date <= str(datetime.now(UTC).date())
    assert client.generate("a", fingerprint=f"{plain}@2001-02-03").fingerprint == plain
    with pytest.raises(TokenloomError, match="UTC date or time after its @"):
        client.generate("a", fingerprint=f"{plain}@yesterday")


def test_a_stream_from_another_day_resumes_with_its_own_prompt(gateway):
    today = gateway.client.generate([USER], **DATED)
    workers = today.fingerprint.partition("@")[0]
    then = gateway.client.generate([USER], **DATED, fingerprint=f"{workers}@2001-02-03")
    assert then.token_ids[2:] != today.token_ids[2:]
    request = pb.GenerateRequest(
        chat={"messages": [USER], "template_args": DATED["template_args"]},
        max_new_tokens=12,
        ignore_eos=True,
        fingerprint=then.fingerprint,
        received=[{"token_ids": then.token_ids[:2]}],
    )
    with grpc.insecure_channel(gateway.address, CHANNEL_OPTIONS) as channel:
        generate = GenerationServiceStub(channel).Generate
        assert generate(request).outputs[0].token_ids == then.token_ids[2:]
        request.fingerprint = workers
        with pytest.raises(grpc.RpcError, match="with its date"):
            generate(request)


def test_an_answer_that_goes_on_from_a_message_keeps_its_leading_space(gateway):
    messages = [USER, {"role": "assistant", "content": "the"}]
    (cat,) = gateway.client.tokenize("the cat")[2:]
    options = {"max_new_tokens": 1, "logit_bias": {cat: 100}}
    assert gateway.client.generate(messages, **options).text == "cat"
    assert gateway.client.generate(messages, continue_final_message=True, **options).text == " cat"
    for body in (
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template_kwargs": {"continue_final_message": True}},
    ):
        body |= {"messages": messages, "max_tokens": 1, "logit_bias": {cat: 100}}
        assert (
            post(gateway, "chat/completions", **body)["choices"][0]["message"]["content"] == " cat"
        )


def test_a_long_chat_that_takes_its_errors_advice_loses_only_old_turns(gateway):
    system, old = USER | {"role": "system"}, [USER | {"content": "dog " * 200}]
    long = {"messages": [system, *old, old[0] | {"role": "assistant"}, USER], "max_tokens": 8}
    for given in None, 9000:
        error = post(gateway, "chat/completions", **long, truncate_prompt_tokens=given)["error"]
        assert error["message"].endswith("or set truncate_prompt_tokens to 248")
    cut = post(gateway, "chat/completions", **long, truncate_prompt_tokens=248)
    short = post(gateway, "chat/completions", messages=[system, USER], max_tokens=8)
    assert (cut["choices"], cut["usage"]) == (short["choices"], short["usage"])


def test_a_text_far_past_the_context_is_refused_uncounted(gateway):
    with pytest.raises(TokenloomError, match=r"has over \d+ tokens, which leaves no room"):
        gateway.client.generate("the cat " * 200_000)
    with pytest.raises(TokenloomError, match=r"texts\[0\] has over \d+ tokens"):
        gateway.client.score("the cat " * 200_000)


def test_a_schema_cannot_go_on_from_json_that_the_last_message_began(gateway):
    def answer(start):
        messages = [USER, {"role": "assistant", "content": start}]
        return gateway.client.generate(
            messages, continue_final_message=True, json_schema={"const": 7}
        )

    assert answer("the cat :").text == "7"
    with pytest.raises(TokenloomError, match="the last message begins the JSON"):
        answer('{"a":')


def test_a_setting_for_beams_is_refused_once_the_checkpoint_is_known_to_have_none(gateway):
    error = post(gateway, "completions", prompt="a", length_penalty=2)["error"]
    assert "applies only to beam search" in error["message"]


def test_the_checkpoints_defaults_are_named_in_the_fingerprint_that_they_have_a_part_in(gateway):
    generate, (model,) = partial(gateway.client.generate, "the"), gateway.client.list_models()
    answer = generate(model_defaults=True, ignore_eos=True)
    assert (answer.fingerprint, len(answer.token_ids)) == (
        f"{model.fingerprint}+{model.defaults}",
        7,
    )
    assert generate(fingerprint=answer.fingerprint).fingerprint == model.fingerprint
    with pytest.raises(TokenloomError, match=rf"FAILED_PRECONDITION.*\+{model.defaults}"):
        generate(model_defaults=True, fingerprint=f"{model.fingerprint}+00000000")
