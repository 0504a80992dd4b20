"""Fields, limits and refusals, on a tiny model."""

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support import tiny
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits

INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def address(tiny_service):
    return tiny_service


async def tokens(stub, **fields):
    response = await stub.Generate(pb.GenerateRequest(**{"max_new_tokens": 6} | fields))
    return list(response.outputs[0].token_ids), response.usage.prompt_tokens


async def refusal(call, code=INVALID):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    assert caught.value.code() is code
    return caught.value.details()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"token_ids": {}}, ["token_ids", "empty"]),
        ({"token_ids": {"ids": [2**32 - 1]}}, ["token_ids", "4294967295", "403"]),
        ({"token_ids": {"ids": [403, 1]}, "truncate_prompt_tokens": 1}, ["403"]),
        ({"token_ids": {"ids": [1] * 500_000}}, ["token_ids", "500000", "truncate_prompt_tokens"]),
        ({"text": "a", "max_new_tokens": 2**32 - 1}, ["max_new_tokens", "4294967295", "500000"]),
        ({"text": "a", "truncate_prompt_tokens": 0}, ["truncate_prompt_tokens", "0", "1"]),
        ({"text": "é" * 25_000_000}, ["text", "50000000", str(limits.MAX_TEXT_BYTES)]),
    ],
)
async def test_a_refusal_names_the_field_the_value_and_the_limit(stub, fields, words):
    message = await refusal(stub.Generate(pb.GenerateRequest(**fields)))
    assert all(word in message for word in words), message


async def test_a_field_from_a_newer_proto_is_refused_rather_than_ignored(stub):
    request = pb.GenerateRequest(text="a")
    request.MergeFromString(b"\xc0\x3e\x01")  # Field 1000.
    assert "1000" in await refusal(stub.Generate(request))


async def test_text_that_is_not_utf8_is_bad_input(address):
    async with grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        call = channel.unary_unary("/tokenloom.v1.GenerationService/Generate")
        assert "not UTF-8" in await refusal(call(b"\x12\x02\xff\xfe"))


async def test_a_batch_is_bounded_in_all_and_not_only_item_by_item(stub):
    for item, limit in [
        ({"text": "a" * 2_000_000}, limits.MAX_CALL_TEXT_BYTES),
        ({"token_ids": {"ids": [1] * 300_000}}, limits.MAX_CALL_TOKENS),
    ]:
        call = stub.GenerateBatch(pb.GenerateBatchRequest(requests=[item] * 5))
        assert f"the limit is {limit}" in await refusal(call)


async def test_a_huge_model_name_still_gets_not_found(stub):
    call = stub.Generate(pb.GenerateRequest(model="x" * 100_000, text="a"))
    assert "tiny" in await refusal(call, grpc.StatusCode.NOT_FOUND)


async def test_calls_with_too_many_items_are_refused(stub):
    count = limits.MAX_ITEMS + 1
    for call in (
        stub.GenerateBatch(pb.GenerateBatchRequest(requests=[{"text": "a"}] * count)),
        stub.Tokenize(pb.TokenizeRequest(texts=["a"] * count)),
        stub.Detokenize(pb.DetokenizeRequest(token_ids=[{}] * count)),
    ):
        assert f"{count} items; the limit is {limits.MAX_ITEMS}" in await refusal(call)


async def test_truncation_keeps_the_last_tokens(stub):
    text = "the cat sat on the mat"
    ids = tiny.byte_level_tokenizer().encode(text).ids
    expected = await tokens(stub, token_ids={"ids": ids[-3:]})
    assert expected != await tokens(stub, text=text)
    assert await tokens(stub, text=text, truncate_prompt_tokens=3) == expected
    assert await tokens(stub, token_ids={"ids": ids}, truncate_prompt_tokens=3) == expected
    assert await tokens(stub, text=text, truncate_prompt_tokens=99) == await tokens(stub, text=text)


async def test_literal_special_tokens_are_plain_text(stub):
    assert (await tokens(stub, text="</s>"))[1] == 1
    assert (await tokens(stub, text="</s>", literal_special_tokens=True))[1] == 4


async def test_lengths_of_zero_and_of_the_default(stub):
    assert await tokens(stub, text="the", max_new_tokens=0) == ([], 1)
    assert len((await tokens(stub, text="the", max_new_tokens=None, ignore_eos=True))[0]) == 256


async def test_a_pinned_fingerprint_must_match(stub):
    fingerprint = (await stub.ListModels(pb.ListModelsRequest())).models[0].fingerprint
    assert await tokens(stub, text="a", fingerprint=fingerprint) == await tokens(stub, text="a")
    call = tokens(stub, text="a", fingerprint="other")
    assert fingerprint in await refusal(call, grpc.StatusCode.FAILED_PRECONDITION)


async def test_tokenize_and_detokenize_round_trip(stub):
    texts = ["", "the cat", "  🦩 </s>\n", "x" * 300_000]
    rows = (await stub.Tokenize(pb.TokenizeRequest(texts=texts))).token_ids
    assert [row.ids for row in rows] == [tiny.byte_level_tokenizer().encode(t).ids for t in texts]
    assert (await stub.Detokenize(pb.DetokenizeRequest(token_ids=rows))).texts == texts
    call = stub.Detokenize(pb.DetokenizeRequest(token_ids=[{}, {"ids": [403]}]))
    assert "token_ids[1] holds token id 403" in await refusal(call)


def test_reflection_describes_the_public_services_alone(address):
    with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        ours = [name for name in database.get_services() if name.startswith("tokenloom")]
        public = ("GenerationService", "StatusService", "TranscriptionService")
        assert ours == [f"tokenloom.v1.{name}" for name in public]
        assert database.FindFileContainingSymbol(ours[0]).name == "tokenloom/v1/generation.proto"
