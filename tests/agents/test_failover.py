"""A stream of reasoning and calls outlives its worker and its gateway, with the same ids."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx2
import pytest

from tests.support import families
from tests.support.cluster import Cluster
from tests.support.families import FAMILIES, USER, tool
from tests.support.formats import DIGIT, PERSON, SCHEMAS, check_json, record
from tests.support.processes import free_port, wait_until
from tokenloom import Client
from tokenloom.client.requests import CHANNEL_OPTIONS, generate_requests
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub
from tokenloom_gateway.generation.outputs import joined_calls

TOOLS = [tool("person", PERSON), tool("digit", record(value=DIGIT))]
OPTIONS = {"tools": TOOLS, "tool_choice": "required", "reasoning_budget": 30}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, integration):
    return families.save(tmp_path_factory.mktemp("model"), FAMILIES["qwen3.5"])


@pytest.fixture(scope="module")
def steady(folder):
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        cluster.worker()
        cluster.address = (gateway := cluster.gateway()).address
        cluster.caller = cluster.client(gateway)
        yield cluster


@pytest.fixture(scope="module")
def two_calls(steady, folder):
    """The options of an answer with reasoning and two calls, and that answer."""
    opening = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    [opening] = [token["id"] for token in opening if token["content"] == "<tool_call>"]
    for seed in range(200):
        options = OPTIONS | {"seed": seed, "max_new_tokens": 600, "logit_bias": {opening: 5}}
        answer = steady.caller.generate([USER], **options)
        if (
            len(answer.tool_calls) == 2
            and answer.finish_reason == "tool_calls"
            and answer.reasoning
        ):
            return options, answer
    raise AssertionError("no seed gives two calls")


def summary(deltas):
    return (
        [token for delta in deltas for token in delta.token_ids],
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        list(joined_calls(call for delta in deltas for call in delta.tool_calls)),
    )


def test_a_stream_is_unchanged_through_a_killed_worker_and_then_a_killed_gateway(folder, two_calls):
    options, answer = two_calls
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        first, doomed, deltas = cluster.gateway(), cluster.worker(pace=0.05), []
        second_port = free_port()
        client = cluster.enter_context(Client([first.address, f"127.0.0.1:{second_port}"]))
        reading = cluster.enter_context(ThreadPoolExecutor()).submit(
            lambda: [deltas.append(each) for each in client.stream([USER], timeout=120, **options)]
        )
        wait_until(lambda: summary(deltas[:])[1])
        doomed.kill()
        cluster.gateway(port=second_port)
        cluster.worker("--backend=cpu-portable", "--step-tokens=7", pace=0.05)
        wait_until(lambda: summary(deltas[:])[3])
        first.kill()
        assert len(summary(deltas[:])[3]) == 1
        reading.result()
    assert summary(deltas) == summary([answer])
    assert deltas[-1].finish_reason == "tool_calls"
    assert deltas[-1].usage.reasoning_tokens == answer.usage.reasoning_tokens


def test_a_stream_resumes_after_any_token(steady, folder, two_calls):
    options, answer = two_calls
    [request] = generate_requests([[USER]], options | {"fingerprint": answer.fingerprint}, "")
    with grpc.insecure_channel(steady.address, CHANNEL_OPTIONS) as channel:
        stub, (tokens, reasoning, _, calls) = GenerationServiceStub(channel), summary([answer])
        model = families.InProcess(folder)
        before = list(model.deltas(model.plan(**options), tokens))
        for count in range(1, len(tokens), 3):
            del request.received[:]
            request.received.add(token_ids=tokens[:count])
            joined = summary([*before[:count], *stub.Generate(request).outputs])
            assert joined[:2] == (tokens, reasoning)
            assert [call.arguments for call in joined[3]] == [call.arguments for call in calls]
        request.received[0].token_ids[-3] = 0
        with pytest.raises(grpc.RpcError, match="breaks the chat's format"):
            stub.Generate(request)


@pytest.mark.parametrize("more", [{"seed": 1, "num_sequences": 6}, {"num_beams": 3}])
def test_a_random_models_calls_are_valid_and_the_same_in_a_crowd(steady, more):
    names = ["person", "pattern", "integer", "enum", "tuple", "optional", "any of", "formats"]
    schemas = {f"f{at}": record(a=SCHEMAS[name]) for at, name in enumerate(names)}
    options = OPTIONS | {"tools": [tool(*each) for each in schemas.items()], "reasoning_budget": 3}
    options |= {"max_new_tokens": 400} | more
    chats = [[{"role": "user", "content": f"{number}"}] for number in range(4)]
    answers = steady.caller.generate(chats, **options)
    assert answers[2].outputs == steady.caller.generate(chats[2], **options).outputs
    calls = [call for answer in answers for each in answer.outputs for call in each.tool_calls]
    whole = [call for call in calls if call.complete]
    assert len(whole) >= 4
    for call in whole:
        check_json(schemas[call.name], call.arguments)


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        ("/v1/responses", {"input": "Hi"}, ["error", "response.failed"]),
        (
            "/v1/messages",
            {"messages": [USER], "max_tokens": 9000},
            ["content_block_delta", "error"],
        ),
    ],
)
def test_a_stream_that_fails_ends_with_its_apis_error(folder, path, body, ending):
    with Cluster(folder) as cluster:
        cluster.redis()
        cluster.tokenizer()
        gateway = cluster.gateway("--http-port", port := free_port(), "--drain-timeout=0")
        cluster.worker(pace=0.05)
        body |= {"stream": True, "logit_bias": {"100": 100}}
        names = []
        with httpx2.stream(
            "POST", f"http://127.0.0.1:{port}{path}", json=body, trust_env=False
        ) as answer:
            for line in answer.iter_lines():
                if line.startswith("event: "):
                    names.append(line.removeprefix("event: "))
                    if len(names) == 5:
                        gateway.terminate()
    assert names[-2:] == ending
