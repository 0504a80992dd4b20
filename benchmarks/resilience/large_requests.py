"""What the largest legal and the smallest illegal request of each shape cost other callers."""

import contextlib
import http.client
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from benchmarks.comparison import heading, row
from benchmarks.workload import Prose
from tests.support.processes import Deployment, free_port
from tokenloom import Client
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits

MIB = 1 << 20
Shape = tuple[str, str, bytes]  # Its name, an HTTP path or a gRPC method, and its bytes.


def _http_shapes(text: str) -> Iterator[Shape]:
    def completion(name: str, **body: Any) -> Shape:
        return name, "/v1/completions", json.dumps({"max_tokens": 1} | body).encode()

    def chat(name: str, **body: Any) -> Shape:
        body = {"max_tokens": 1, "messages": [{"role": "user", "content": "a"}]} | body
        return name, "/v1/chat/completions", json.dumps(body, separators=(",", ":")).encode()

    cut, ids = {"truncate_prompt_tokens": 8}, [50_000] * limits.MAX_CALL_TOKENS
    yield completion("1,048,576 ids, truncated", prompt=ids, **cut)
    yield completion("one id more", prompt=[*ids, 1], **cut)
    yield completion("31 MiB of `[1]`", prompt=[[1]] * (31 * MIB // 5))
    yield completion("2 MiB of text, truncated", prompt=text, **cut)
    yield completion("2 MiB of text, past the context", prompt=text)
    yield completion("30 MiB of escapes", prompt="\x01" * 5 * MIB)
    yield completion("1,024 prompts", prompt=["a"] * limits.MAX_ITEMS)
    echo = {"prompt": list(range(1000)), "echo": True, "logprobs": 20}
    yield completion("1,000 ids echoed 128 times with 20 alternatives", n=128, **echo)
    yield completion("that twice", n=128, **echo | {"prompt": [echo["prompt"]] * 2})
    yield chat("260,000 objects in its arguments", chat_template_kwargs={"a": [{}] * 260_000})
    yield chat("4 MB of arguments", chat_template_kwargs={"a": [1.5] * 1_000_000})


def _grpc_shapes(text: str) -> Iterator[Shape]:
    def shape(name: str, method: str, message: Any) -> Shape:
        return name, method, message.SerializeToString()

    ids = {"ids": [35_496] * limits.MAX_CALL_TOKENS}  # GPT-2's longest token.
    wide = {"text": "a", "num_sequences": 128, "max_new_tokens": 1}
    wide["logit_bias"] = dict.fromkeys(range(350), 1.0)
    yield "32 million empty requests", "GenerateBatch", b"\x0a\x00" * (31 * MIB)
    yield shape(
        "128 requests of 128 biased samples",
        "GenerateBatch",
        pb.GenerateBatchRequest(requests=[wide] * 128),
    )
    yield shape(
        "60 million ids", "Generate", pb.GenerateRequest(token_ids={"ids": bytes(60 * MIB)})
    )
    yield shape("60 MiB of text", "Generate", pb.GenerateRequest(text="a" * 60 * MIB))
    yield shape("8 MiB of text", "Tokenize", pb.TokenizeRequest(texts=[text] * 4))
    yield shape("8 MiB past the context", "Score", pb.ScoreRequest(texts=[text] * 4))
    yield shape(
        "1,048,576 short tokens",
        "Detokenize",
        pb.DetokenizeRequest(token_ids=[{"ids": [262] * limits.MAX_CALL_TOKENS}]),
    )
    yield shape("1,048,576 long tokens", "Detokenize", pb.DetokenizeRequest(token_ids=[ids]))


def _post(port: int, path: str, body: bytes | None = None) -> str:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        while response.read(MIB):
            pass
        return str(response.status)


def _call(address: str, method: str, message: bytes) -> str:
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        try:
            channel.unary_unary(f"/tokenloom.v1.GenerationService/{method}")(message)
        except grpc.RpcError as error:
            return str(error.code().name)
    return "OK"


@contextlib.contextmanager
def _sampled(measure: Callable[[], float]) -> Iterator[list[float]]:
    samples, done = [measure()], threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            samples.append(measure())

    (thread := threading.Thread(target=sample)).start()
    yield samples
    done.set()
    thread.join()


def _seconds(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def _measure(roles: Deployment, tokenizer: Any, shape: Shape) -> None:
    """On a gateway of its own, so that earlier requests have left it no memory to reuse."""
    name, target, data = shape
    with (
        roles.gateway("--http-port", port := free_port()) as gateway,
        Client(roles.address) as client,
    ):
        roles.wait_for_workers(1)
        client.generate("a", max_new_tokens=1)
        with (
            _sampled(lambda: _seconds(lambda: _post(port, "/health"))) as health,
            _sampled(lambda: _seconds(lambda: client.tokenize("a"))) as other,
            _sampled(lambda: gateway.memory_info().rss / MIB) as memory,
            _sampled(lambda: tokenizer.memory_info().rss / MIB) as theirs,
        ):
            start = time.monotonic()
            over_http = target.startswith("/")
            status = _post(port, target, data) if over_http else _call(roles.address, target, data)
            seconds = time.monotonic() - start
    row(
        *(f"`{target}`", name, status, f"{seconds:.2f} s"),
        *(f"{max(health) * 1000:.0f} ms", f"{max(other) * 1000:.0f} ms"),
        *(f"{max(memory) - memory[0]:.0f} MiB", f"{max(theirs):.0f} MiB"),
    )


def large_requests(folder: Path, prose: Prose, rounds: int) -> None:
    heading(
        "Large requests, one at a time",
        *("call", "request", "status", "takes", "slowest `/health`", "slowest small `Tokenize`"),
        *("the gateway grows", "the tokenizer worker's peak"),
    )
    some = prose.take(1000).text.encode("ascii", "ignore").decode()
    text = (some * (2 * MIB // len(some) + 1))[: limits.MAX_TEXT_BYTES]
    with Deployment() as roles:
        roles.redis()
        tokenizer = roles.tokenizer(folder)
        roles.worker(folder, "--threads=1")
        for shapes in (_http_shapes, _grpc_shapes):
            for shape in shapes(text):
                _measure(roles, tokenizer, shape)
