"""Requests with the answers of transformers in float32, on real models and both queues."""

import asyncio
import json
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import ParseDict

from tests.support.forked import ForkedDeployment
from tests.support.processes import GPT2, SMOLLM2
from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb

LINES = (Path(__file__).parents[1] / "data/cases.jsonl").read_text().splitlines()
CASES = [case for case in map(json.loads, LINES) if case["rpc"] == "Generate"]
SCORE_CASES = [case for case in map(json.loads, LINES) if case["rpc"] == "Score"]
TOLERANCE = 2e-3


@pytest.fixture(scope="module", params=["embedded", "redis"])
def address(request, integration):
    with ForkedDeployment() as deployment:
        if request.param == "embedded":
            deployment.serve("--model", GPT2, "--model", SMOLLM2)
        else:
            deployment.redis()
            deployment.worker(GPT2)
            deployment.worker(SMOLLM2)
            deployment.gateway()
            deployment.tokenizer(GPT2, SMOLLM2)
            deployment.wait_for_workers(2)
        yield deployment.address


def request_of(case):
    return ParseDict(case["request"], pb.GenerateRequest())


def joined(deltas):
    assert deltas[0].fingerprint
    assert deltas[0].request_id
    assert [delta.HasField("usage") for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    outputs = {}
    for part in (part for delta in deltas for part in delta.outputs):
        whole = outputs.setdefault(part.index, pb.Output())
        assert not whole.finish_reason
        text = whole.text + part.text
        whole.MergeFrom(part)
        whole.text = text
    return pb.GenerateResponse(outputs=map(outputs.get, sorted(outputs)), usage=deltas[-1].usage)


async def unary(stub, case):
    try:
        return await stub.Generate(request_of(case))
    except grpc.aio.AioRpcError as error:
        return RequestError(error.code(), error.details())


async def streamed(stub, case):
    try:
        return joined([delta async for delta in stub.GenerateStream(request_of(case))])
    except grpc.aio.AioRpcError as error:
        return RequestError(error.code(), error.details())


def check(case, answer):
    if "error" in case:
        assert answer.code.name == case["error"]["code"], case["name"]
        assert all(word in str(answer) for word in case["error"]["mentions"]), str(answer)
        return
    assert not isinstance(answer, RequestError), f"{case['name']}: {answer}"
    expected = ParseDict(case["expect"], pb.GenerateResponse())
    for index, (got, wanted) in enumerate(zip(answer.outputs, expected.outputs, strict=True)):
        assert (got.index, got.text, got.token_ids) == (index, wanted.text, wanted.token_ids)
        assert (got.finish_reason, got.HasField("score")) == (
            wanted.finish_reason,
            wanted.HasField("score"),
        )
        assert [got.score, *got.logprobs] == pytest.approx(
            [wanted.score, *wanted.logprobs], abs=TOLERANCE
        )
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens
    assert answer.usage.generated_tokens == sum(len(o.token_ids) for o in expected.outputs)


@pytest.mark.parametrize("call", [unary, streamed])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
async def test_alone(stub, case, call):
    check(case, await call(stub, case))


@pytest.mark.parametrize("case", SCORE_CASES, ids=lambda case: case["name"])
async def test_score(stub, case):
    response = await stub.Score(ParseDict(case["request"], pb.ScoreRequest()))
    for got, wanted in zip(response.scores, case["expect"]["scores"], strict=True):
        assert got.token_ids == wanted["token_ids"]
        assert list(got.logprobs) == pytest.approx(wanted["logprobs"], abs=TOLERANCE)


async def test_all_at_once_unary_and_streamed(stub):
    calls = [(case, call) for case in CASES for call in (unary, streamed)]
    scoring = asyncio.gather(*(test_score(stub, case) for case in SCORE_CASES))
    answers = await asyncio.gather(*(call(stub, case) for case, call in calls))
    await scoring
    for (case, _), answer in zip(calls, answers, strict=True):
        check(case, answer)


async def test_all_in_one_batch(stub):
    response = await stub.GenerateBatch(pb.GenerateBatchRequest(requests=map(request_of, CASES)))
    for case, result in zip(CASES, response.results, strict=True):
        failed = result.HasField("error")
        check(case, RequestError.from_proto(result.error) if failed else result.response)


async def test_all_over_one_exchange(stub):
    requests = [pb.ExchangeRequest(id=case["name"], generate=request_of(case)) for case in CASES]
    responses = [response async for response in stub.Exchange(iter(requests))]
    for case in CASES:
        mine = [response for response in responses if response.id == case["name"]]
        assert [response.done for response in mine] == [False] * (len(mine) - 1) + [True]
        if mine[-1].HasField("error"):
            check(case, RequestError.from_proto(mine[-1].error))
        else:
            check(case, joined([response.delta for response in mine]))


async def test_an_ignored_end_token_is_an_ordinary_one(stub):
    request = request_of(next(case for case in CASES if case["name"] == "first-token-is-eos"))
    request.ignore_eos, request.max_new_tokens = True, 3
    output = (await stub.Generate(request)).outputs[0]
    assert (output.token_ids[0], len(output.token_ids)) == (50256, 3)
    assert output.text.startswith("<|endoftext|>")
    assert output.finish_reason == pb.FINISH_REASON_LENGTH


async def test_an_absent_length_is_what_is_left_of_the_context(stub):
    request = request_of(next(case for case in CASES if case["name"] == "fills-the-context"))
    request.ClearField("max_new_tokens")
    assert (await stub.Generate(request)).usage.generated_tokens == 8


async def test_with_several_models_a_request_must_name_one(stub):
    models = (await stub.ListModels(pb.ListModelsRequest())).models
    assert {(m.name, m.context_length, m.workers, m.precision, m.exact) for m in models} == {
        (GPT2, 1024, 1, "float32", True),
        (SMOLLM2, 8192, 1, "float32", True),
    }
    answer = await unary(stub, {"request": {"text": "Hello"}})
    assert answer.code is grpc.StatusCode.INVALID_ARGUMENT
    assert GPT2 in str(answer)
