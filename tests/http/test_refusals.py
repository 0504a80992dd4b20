import json
import socket

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.http import chat, completions

USER = {"role": "user", "content": "a"}
BODIES = {"completions": {"prompt": "a"}, "chat/completions": {"messages": [USER]}}
JSON = {"type": "json_object"}
BAD_SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": {"properties": {"num_sequences": {"$dynamicRef": "#"}}}},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def refusal(web, path, body, status=400):
    response = web.post(f"/v1/{path}", content=json.dumps(BODIES[path] | body))
    assert response.status_code == status, response.text
    assert response.headers["x-should-retry"] == "false"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"max_token": 5}, "max_token"),
        ("completions", {"stream": True, "stream_options": {"x": 1}}, "stream_options.x"),
        ("chat/completions", {"tools": [{"type": "custom"}]}, "tools[0].type"),
        ("chat/completions", {"functions": [{"name": "f"}]}, "functions"),
        ("chat/completions", {"tool_choice": "any"}, "tool_choice"),
        ("chat/completions", {"messages": [USER, USER | {"role": "function"}]}, "messages[1].role"),
        (
            "chat/completions",
            {"messages": [USER | {"content": [IMAGE]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(web, path, body, param):
    error = refusal(web, path, body)
    assert (error["param"], error["code"]) == (param, "unsupported_parameter")
    assert error["message"].startswith(f"{param} is not supported")


def test_an_image_is_refused_as_not_text(web):
    error = refusal(web, "chat/completions", {"messages": [USER | {"content": [IMAGE]}]})
    assert error["message"].endswith("as 'image_url'; a chat can hold only text")


def test_values_that_ask_for_nothing_are_taken(web):
    idle = {"logit_bias": {}, "best_of": 1, "suffix": None, "stop": [], "user": "u", "n": 1.0}
    assert web.post("/v1/completions", json={"prompt": "a"} | idle).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("completions", {"logit_bias": {"a": 1}}, "logit_bias", "'a', which is not a token id"),
        ("completions", {"logit_bias": {"999": 1}}, "logit_bias", "0 to 402"),
        ("completions", {"logit_bias": {"5": 101}}, "logit_bias", "from -100 to 100"),
        ("completions", {"best_of": 2, "n": 3}, "best_of", "from n to 128"),
        ("completions", {"best_of": 2, "stream": True}, "best_of", "cannot go with stream"),
        ("completions", {"top_k": -2}, "top_k", "must not be negative"),
        ("completions", {"cache_salt": "x" * 257}, "cache_salt", "the limit is 256"),
        ("completions", {"prompt": []}, "prompt", "empty array"),
        ("completions", {"prompt": [[]]}, "prompt", "prompt is empty"),
        ("completions", {"prompt": [1, True]}, "prompt[1]", "must be an integer"),
        ("completions", {"prompt": [[1], [2, -1]]}, "prompt[1][1]", "must not be negative"),
        ("completions", {"prompt": [[1], [999]]}, "prompt", "0 to 402 (in prompt[1])"),
        ("completions", {"prompt": "\ud83d"}, "prompt", "surrogate"),
        ("completions", {"prompt": ["a"] * 1025}, "prompt", "the limit is 1024"),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, "prompt", "1152 choices"),
        ("completions", {"max_tokens": "5"}, "max_tokens", "'5'; it must be an integer"),
        ("completions", {"max_tokens": 2**40}, "max_tokens", "too large"),
        ("completions", {"temperature": float("nan")}, "temperature", "must be finite"),
        ("completions", {"n": 0}, "n", "n is 0; it must be from 1 to 128"),
        ("completions", {"logprobs": 21, "stream": True}, "logprobs", "from 0 to 20"),
        ("completions", {"model": "whisper-1"}, None, "speech model"),
        ("completions", {"response_format": JSON, "regex": "a"}, "regex", "remove one"),
        (
            "completions",
            {"response_format": JSON, "min_tokens": 2},
            "min_tokens",
            "response_format",
        ),
        ("chat/completions", {"response_format": BAD_SCHEMA}, "response_format", "/num_sequences"),
        ("chat/completions", {"messages": []}, "messages", "messages is empty"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ("chat/completions", {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "0 to 20"),
        ("chat/completions", {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differ"),
    ],
)
def test_a_bad_value_is_refused_in_the_callers_terms(web, path, body, param, words):
    error = refusal(web, path, body)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


def test_a_completion_needs_its_prompt(web):
    assert web.post("/v1/completions", json={}).json()["error"]["message"] == "prompt is required"


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_request_past_the_context_has_the_code_that_tools_look_for(web, name):
    error = refusal(web, "chat/completions", {name: 500_000})
    assert (error["code"], error["param"]) == ("context_length_exceeded", name)
    assert f"lower {name} to" in error["message"]


def test_a_prompt_past_the_context_is_the_parameter_at_fault(web):
    error = refusal(web, "chat/completions", {"messages": [USER | {"content": "🦩" * 126_000}]})
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


def test_an_unknown_model_is_not_found(api):
    with pytest.raises(openai.NotFoundError, match="'max_new_tokens' is not served") as caught:
        api.completions.create(model="max_new_tokens", prompt="a", stream=True)
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("body", "words"),
    [(b"", "not JSON"), (b"\xff", "not JSON"), (b"[]", "JSON object"), (b"[" * 99999, "nested")],
    ids=["empty", "binary", "array", "deep"],
)
def test_a_body_that_is_no_json_object_is_refused(web, body, words):
    response = web.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_unknown_paths_and_methods_have_the_error_shape(web):
    assert "/v1/completions" in web.post("/v1/moderations").json()["error"]["message"]
    response = web.get("/v1/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


def raw_answer(service, request):
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2]))) as caller:
        caller.sendall(request)
        return caller.recv(100)


def test_a_huge_body_is_refused_before_it_is_sent(service):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer wide\r\n"
    assert b" 413 " in raw_answer(service, head + b"Content-Length: 99999999\r\n\r\n")


def test_a_malformed_request_leaves_nothing_in_the_log(service, web):
    head = b"GET /v1/models HTTP/1.1\r\nHost: a\r\n"
    assert b" 400 " in raw_answer(service, head + b"Authorization Bearer hush\r\n\r\n")
    assert web.get("/health").is_success
    assert "hush" not in service.output()


VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 3, 10**400, 1e300, float("nan"), "", "text", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "\ud800"]), inner, max_size=2)
    ),
    max_leaves=4,
)
NAMES = [
    *("prompt", "messages", "model", "n", "seed", "stop", "top_p", "top_k", "stop_token_ids"),
    *("logprobs", "stream_options", "chat_template_kwargs", "response_format", "ignore_eos"),
    *("logit_bias", "best_of", "tools", "tool_choice", "metadata", "service_tier", "cache_salt"),
]


@settings(max_examples=200)
@given(name=st.sampled_from(NAMES), value=VALUES)
def test_any_value_is_read_or_refused(name, value):
    for read, body in zip((completions.read_order, chat.read_order), BODIES.values(), strict=True):
        try:
            assert read(body | {name: value}).requests
        except RequestError as error:
            assert name in str(error) or "num_sequences" in str(error)  # noqa: PT017
