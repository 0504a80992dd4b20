import json

import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import completion_create_params as chat

from tests.cli.batch.stand_in import run, start, written
from tokenloom.runtime.errors import FatalError

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "boolean"}
REFUSED = object()
# For each parameter, a value and the options that it must give.
SHARED = {
    "model": ("m", {}),
    "frequency_penalty": (0.5, {"frequency_penalty": 0.5}),
    "presence_penalty": (0.5, {"presence_penalty": 0.5}),
    "logit_bias": ({"7": -100}, {"logit_bias": {7: -100}}),
    "max_tokens": (5, {"max_new_tokens": 5}),
    "n": (2, {"num_sequences": 2}),
    "seed": (-1, {"seed": 2**64 - 1}),
    "stop": ("END", {"stop": ["END"]}),
    "stream_options": ({"include_usage": True}, {}),
    "temperature": (0, {"temperature": 0}),
    "top_p": (0, {"top_p": 1, "temperature": 0}),
    "user": ("u", {}),
}
OF_CHATS = SHARED | {
    "messages": (HI, {}),
    "audio": ({"format": "wav", "voice": "ash"}, REFUSED),
    "function_call": ("none", {}),
    "functions": ([{"name": "f"}], REFUSED),
    "logprobs": (True, {"logprobs": 0}),
    "max_completion_tokens": (5, {"max_new_tokens": 5}),
    "metadata": ({"a": "b"}, {}),
    "modalities": (["text", "audio"], REFUSED),
    "moderation": ({"model": "omni"}, REFUSED),
    "parallel_tool_calls": (True, {}),
    "prediction": ({"type": "content", "content": "a"}, {}),
    "prompt_cache_key": ("k", {}),
    "prompt_cache_options": ({"mode": "implicit"}, {}),
    "prompt_cache_retention": ("24h", {}),
    "reasoning_effort": ("high", REFUSED),
    "response_format": (
        {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": SCHEMA}},
        {"json_schema": SCHEMA},
    ),
    "safety_identifier": ("s", {}),
    "service_tier": ("flex", {}),
    "store": (True, {}),
    "tool_choice": ("auto", {}),
    "tools": ([{"type": "function", "function": {"name": "f"}}], REFUSED),
    "top_logprobs": (2, REFUSED),  # Without logprobs.
    "verbosity": ("low", REFUSED),
    "web_search_options": ({}, REFUSED),
}
OF_COMPLETIONS = SHARED | {
    "prompt": (["Hi"], {}),
    "best_of": (3, REFUSED),
    "echo": (True, REFUSED),
    "logprobs": (2, {"logprobs": 2}),
    "suffix": ("end", REFUSED),
}


def request(**body):
    url = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    return {"custom_id": "r", "method": "POST", "url": url, "body": body}


def sent(service):
    call = ("model", "fingerprint", "priority", "timeout", "cache_salt")
    return {name: value for name, value in service.options[-1].items() if name not in call}


@pytest.mark.parametrize(
    ("types", "cases", "base"),
    [(chat, OF_CHATS, {"messages": HI}), (completion, OF_COMPLETIONS, {"prompt": "Hi"})],
)
def test_each_of_openais_parameters_is_honoured_or_refused_by_name(service, types, cases, base):
    for name in types.CompletionCreateParamsBase.__annotations__:
        value, expected = cases[name]
        start([request(**base, max_tokens=5), request(**base | {"max_tokens": 5, name: value})])
        line = written()[1]
        assert line["id"] == "r"
        if expected is REFUSED:
            assert name in line["error"]["message"]
        else:
            options = sent(service) | ({"seed": line["seed"]} if name == "seed" else {})
            assert options == {"model_defaults": True, "max_new_tokens": 5} | expected, name


def test_what_a_body_leaves_out_is_the_jobs_flag_or_else_openais_default(service):
    start([request(prompt="Hi", stop=None)])
    assert sent(service) == {"model_defaults": True, "max_new_tokens": 16}
    start([request(prompt="Hi")], "--temperature=0", "--max-new-tokens=3")
    assert sent(service) == {"model_defaults": True, "temperature": 0, "max_new_tokens": 3}
    start([request(messages=HI)])
    assert sent(service) == {"model_defaults": True}


def test_a_body_is_read_as_over_http_where_grpc_is_stricter(service):
    tools = {"tools": [{"type": "function"}], "tool_choice": "none", "reasoning_effort": "none"}
    assert start([request(messages=HI, n=3, temperature=0, max_tokens=2, stop="", **tools)]) == 0
    assert len(written()[0]["outputs"]) == 3
    assert sent(service) == {
        "model_defaults": True,
        "num_sequences": 1,
        "temperature": 0,
        "max_new_tokens": 2,
        "stop": [],
        "template_args": {"enable_thinking": False},
    }


def test_a_plain_row_takes_openais_names_and_stays_greedy(service):
    row = {"prompt": "Hi", "max_tokens": 2, "logprobs": True, "top_logprobs": 3}
    assert start([row]) == 0
    assert sent(service) == {"max_new_tokens": 2, "logprobs": 3}


def test_messages_are_sent_as_text_and_written_as_they_were_read(service):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "bob"},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    start([{"messages": messages}], "--system=Unused")
    assert service.asked[-1] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a\nb", "name": "bob"},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": "No."},
    ]
    assert written()[0]["prompt"] == messages


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (request(messages=HI) | {"url": "/v1/embeddings"}, "/v1/embeddings"),
        (request(messages=HI) | {"url": "/v1/completions"}, "the body has no prompt"),
        (request(messages=HI) | {"method": "GET"}, "must be POST"),
        (request(messages=HI) | {"seed": 1}, "'seed' is outside the body"),
        (request(messages=HI, model="other"), "--ignore model"),
        (request(messages=HI, max_tokens=1, max_completion_tokens=2), "differ"),
        (request(messages=HI, response_format={"type": "grammar"}), "response_format"),
        (request(prompt=["a", "b"]), "a line of its own"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0] has 'tool_calls'"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages[0].content must be text"),
        ({"prompt": [1, 2], "prefill": "a"}, "only to chats"),
    ],
)
def test_what_cannot_be_honoured_is_its_rows_error(service, row, cause):
    assert start([request(messages=HI, model="m"), row]) == 3
    assert cause in written()[1]["error"]["message"]


def test_a_file_for_another_model_is_refused_at_once_and_its_advice_works(service):
    with pytest.raises(FatalError, match=r"'gpt-4o' and the job's is 'm'.*--ignore model"):
        start([request(messages=HI, model="gpt-4o")])
    assert run("--ignore=model") == 0


def test_a_file_of_requests_is_known_by_its_first_line(service, tmp_path):
    (source := tmp_path / "requests").write_text(json.dumps(request(prompt="Hi")))
    assert (run(source=str(source), output="new.jsonl"), service.asked) == (0, ["Hi"])
