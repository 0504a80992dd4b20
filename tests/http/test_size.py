"""Bodies are counted before they are parsed, and answers before they are made."""

import contextlib
import gzip
import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.admission import limits
from tokenloom_gateway.http.body import ValueCounter
from tokenloom_gateway.http.fields import checked_json
from tokenloom_gateway.http.reply import json_array, json_array_of, json_object

TEXT = st.text('a,[{"\\é')
VALUES = st.recursive(
    TEXT | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXT, inner, min_size=1),
    max_leaves=10,
)


def counts(value):
    """Its innermost values, and its strings, arrays and objects."""
    if not isinstance(value, list | dict):
        return 1, int(isinstance(value, str))
    inner = [counts(each) for each in (value.values() if isinstance(value, dict) else value)]
    keys = len(value) if isinstance(value, dict) else 0
    return sum(each[0] for each in inner), 1 + keys + sum(each[1] for each in inner)


@given(VALUES, st.integers(1, 9))
def test_counting_passes_over_strings_however_the_body_is_cut(value, size):
    body, counter = json.dumps(value).encode(), ValueCounter()
    for start in range(0, len(body), size):
        counter.add(body[start : start + size])
    assert (counter.values, counter.fields) == counts(value)


@given(st.lists(VALUES, max_size=40), st.dictionaries(st.sampled_from("xy"), VALUES))
def test_pieces_join_to_the_json_of_the_whole(items, members):
    lazy = {"a": json_array(items), "b": json_array_of(json_array([each]) for each in items)}
    written = json.loads(b"".join(json_object(lazy | members)))
    assert written == members | {"a": items, "b": [[each] for each in items]}


@pytest.mark.parametrize(
    ("path", "start", "part"),
    [
        ("completions", b'{"prompt":[', b"[1],"),
        ("completions", b'{"prompt":[', b"1,"),
        ("chat/completions", b'{"chat_template_kwargs":{"a":[', b"1.5,"),
    ],
)
def test_a_body_of_too_many_values_is_refused_before_its_end(service, path, start, part):
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer wide\r\n"
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2])), 60) as caller:
        caller.sendall(f"{head}Content-Length: {31 << 20}\r\n\r\n".encode() + start)
        caller.sendall(part * ((3 << 20) // len(part)))
        assert b" 400 " in caller.recv(100)


def test_the_largest_prompts_are_still_taken(web):
    for prompt in [5] * limits.MAX_CALL_TOKENS, '[,{"' * 100_000:
        body = {"prompt": prompt, "truncate_prompt_tokens": 4, "max_tokens": 1}
        assert web.post("/v1/completions", json=body).json()["usage"]["prompt_tokens"] == 4


def test_long_template_arguments_are_refused_by_name(web):
    body = {"messages": [{"role": "user", "content": "a"}]}
    body["chat_template_kwargs"] = {"a": ["x" * 1000] * 4000}
    error = web.post("/v1/chat/completions", json=body).json()["error"]
    assert error["message"] == "chat_template_kwargs is over the limit of 2097152 bytes"


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_that_is_too_large_is_refused_before_it_is_scored(web, stream):
    body = {"prompt": [5] * 8000, "n": 64, "echo": True, "logprobs": 20, "stream": stream}
    response = web.post("/v1/completions", json=body)
    assert response.status_code == 400
    assert "at least 10752000 tokens and alternatives" in response.json()["error"]["message"]


def test_a_large_answer_is_sent_as_it_is_written_and_equals_its_stream(web):
    body = {"prompt": list(range(3, 400)) * 2, "n": 2, "echo": True, "logprobs": 20, "seed": 1}
    response = web.post("/v1/completions", json=body | {"max_tokens": 0})
    assert "content-length" not in response.headers
    whole = response.json()["choices"][1]["logprobs"]
    assert [len(column) for column in whole.values()] == [794] * 4
    events = web.post("/v1/completions", json=body | {"max_tokens": 0, "stream": True}).text
    assert (
        json.loads(events.split("\n\n")[1].removeprefix("data: "))["choices"][0]["logprobs"]
        == whole
    )


def test_deep_json_is_written_again_in_one_pass(monkeypatch):
    monkeypatch.delattr(json.encoder, "_make_iterencode")  # It takes a step a level for each value.
    text = "[" * 500 + "1," * 9000 + '{"b":"é","a":1.5}' + "]" * 500
    assert checked_json("a", json.loads(text), len(text)) == text
    with pytest.raises(RequestError, match="a is over the limit"):
        checked_json("a", json.loads(text), len(text) - 1)


def test_a_refused_body_is_inflated_no_further(service):
    body = gzip.compress(bytes(200 << 20), 1)
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer wide\r\n"
    head += f"Content-Encoding: gzip\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2])), 5) as caller:
        caller.sendall(head.encode() + body[: len(body) // 5])
        with contextlib.suppress(ConnectionResetError):  # It hangs up, and waits for no more.
            assert b" 413 " in caller.makefile("rb").read()
