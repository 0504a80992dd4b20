"""Keys, their limits, and what ends a call."""

import json
import socket
import subprocess
import sys
from functools import partial

import openai
import pytest

from tests.support.processes import wait_until
from tokenloom import Client

ENDLESS = {"prompt": "a", "max_tokens": 290_000, "ignore_eos": True}
NARROW = {"Authorization": "Bearer narrow"}


def narrow_status(web):
    return web.post("/v1/completions", json={"prompt": "a"}, headers=NARROW).status_code


def test_models_are_listed_and_found_by_name(api):
    assert [(model.id, model.object) for model in api.models.list()] == [
        ("org/tiny", "model"),
        ("whisper-1", "model"),
    ]
    assert api.models.retrieve("org/tiny").max_model_len == 500_000
    with pytest.raises(openai.NotFoundError):
        api.models.retrieve("other")


def test_everything_but_health_needs_a_key(api, web):
    with pytest.raises(openai.AuthenticationError) as caught:
        api.with_options(api_key="other").models.list()
    assert caught.value.code == "invalid_api_key"
    keyless = {"Authorization": ""}
    for path in ("completions", "chat/completions", "audio/transcriptions"):
        assert web.post(f"/v1/{path}", headers=keyless).status_code == 401
    assert web.head("/health", headers=keyless).status_code == 200
    assert web.get("/health", headers=keyless).json() == {"status": "ok"}


def test_a_key_has_one_limit_for_both_ports(service, api):
    with Client(service.address, api_key="narrow") as client:
        stream = client.stream("a", max_new_tokens=290_000, ignore_eos=True)
        next(stream)
        with pytest.raises(openai.RateLimitError, match="its limit is 1") as caught:
            api.with_options(api_key="narrow").completions.create(model="", prompt="a", stream=True)
        stream.close()
    headers = caught.value.response.headers
    assert (headers["retry-after"], headers["retry-after-ms"]) == ("1", "250")


def test_a_list_longer_than_the_keys_limit_runs_a_part_at_a_time(web):
    wait_until(lambda: narrow_status(web) == 200)
    response = web.post("/v1/completions", json={"prompt": ["a"] * 3}, headers=NARROW)
    assert len(response.json()["choices"]) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels(web, stream):
    wait_until(lambda: narrow_status(web) == 200)
    body = json.dumps(ENDLESS | {"stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer narrow\r\n"
    with socket.create_connection(("127.0.0.1", web.base_url.port)) as caller:
        caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        # Once a later request has been answered, the gateway has come to this one.
        assert web.post("/v1/completions", json={"prompt": "a"}).is_success
        assert narrow_status(web) == 429
    wait_until(lambda: narrow_status(web) == 200, seconds=20)


def test_one_bad_prompt_cancels_the_rest_of_its_list(web):
    post = partial(web.post, "/v1/completions", headers={"Authorization": "Bearer pair"})
    assert post(json=ENDLESS | {"prompt": [[1], [999]]}).status_code == 400
    wait_until(lambda: post(json={"prompt": "a", "n": 2}).status_code == 200, seconds=20)


def test_a_stopping_gateway_keeps_its_streams_and_takes_no_more(new_gateway, web):
    gateway = new_gateway()
    url, body = f"{gateway.url}/v1/completions", ENDLESS | {"stream": True}
    with web.stream("POST", url, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        gateway.terminate()
        wait_until(lambda: web.get(f"{gateway.url}/health").status_code == 503)
        wait_until(lambda: web.post(url, json={"prompt": "a"}).status_code == 503)
        assert gateway.poll() is None
        gateway.terminate()  # The second signal ends the wait.
        *_, last = filter(None, lines)
    assert "this gateway is stopping" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert gateway.wait(60) == 0


@pytest.mark.integration
def test_the_library_is_loaded_only_for_the_port():
    check = "import sys, tokenloom.cli.main, tokenloom_gateway.app; "
    check += "exit('aiohttp' in sys.modules or 'pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=120).returncode == 0
