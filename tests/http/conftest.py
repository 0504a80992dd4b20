"""One service for all of these tests: a tiny chat model and Whisper, behind API keys."""

import httpx2
import openai
import pytest

from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.processes import free_port
from tests.support.speech import WHISPER_TINY
from tokenloom import Client

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }} : {{ m.content }}</s>{% endfor %}{{ opening | d('') }}"
)


@pytest.fixture(scope="package")
def roles(tmp_path_factory, integration):
    """A chat with no max_tokens is bounded by the cache, which is smaller than the context."""
    text = tmp_path_factory.mktemp("http")
    tiny.save_model(text, tokenizer=tiny.sentencepiece_tokenizer(), max_position_embeddings=500_000)
    (text / "chat_template.jinja").write_text(TEMPLATE)
    with Cluster(text) as cluster:
        cluster.model, cluster.whisper = f"org/tiny={text}", f"whisper-1={WHISPER_TINY}"
        cluster.redis()
        cluster.worker("--kv-cache-tokens=300000", wait=False)
        cluster.tokenizer("--model", cluster.whisper)
        yield cluster


@pytest.fixture(scope="package")
def new_gateway(roles, tmp_path_factory):
    """A request waits for its worker, so the gateway need not."""
    keys = tmp_path_factory.mktemp("http") / "keys"
    keys.write_text("wide\nnarrow 1\npair 2\n")

    def start():
        port = free_port()
        gateway = roles.gateway("--http-port", port, "--api-keys", keys)
        gateway.url = f"http://127.0.0.1:{port}"
        return gateway

    return start


@pytest.fixture(scope="package")
def service(new_gateway):
    return new_gateway()


@pytest.fixture(scope="package")
def web(service):
    """For what the openai package would not send, or does not show."""
    headers = {"Authorization": "Bearer wide"}
    with httpx2.Client(base_url=service.url, headers=headers, timeout=60, trust_env=False) as web:
        yield web


@pytest.fixture(scope="package")
def api(service):
    with openai.OpenAI(
        base_url=f"{service.url}/v1",
        api_key="wide",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as api:
        yield api


@pytest.fixture(scope="package")
def grpc_client(service):
    with Client(service.address, api_key="wide") as client:
        yield client
