import contextlib
from types import SimpleNamespace

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.transcription_pb2 import TranscribeRequest
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.validation import check_known_fields
from tokenloom_gateway.api.parsing import count_fields, parse

CONTEXT = SimpleNamespace(peer=lambda: "ipv4:127.0.0.1:1")
MANY = limits.MAX_CALL_FIELDS + 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: pb.GenerateBatchRequest.FromString(b"\x0a\x00" * MANY),
        lambda: pb.GenerateRequest(stop=[""] * MANY),
        lambda: pb.GenerateRequest(chat={"template_args": {"a": [None] * (MANY // 2)}}),
        lambda: pb.GenerateRequest(text="a" * (25 << 20)),
        lambda: pb.TokenIds(ids=[2**31] * (5 << 20)),
    ],
    ids=["requests", "strings", "values", "text", "ids"],
)
async def test_a_crowded_message_is_refused_unparsed(make):
    message = make()
    read = await parse(type(message), message.SerializeToString(), CONTEXT)
    assert read.ByteSize() < 200
    with pytest.raises(
        RequestError, match=r"over 262144 fields|text has 26214400|1048576 token ids"
    ):
        check_known_fields(read)


async def test_a_crowded_request_on_an_exchange_keeps_its_id():
    data = pb.ExchangeRequest(id="mine", generate={"stop": [""] * MANY}).SerializeToString()
    assert (await parse(pb.ExchangeRequest, data, CONTEXT)).id == "mine"


async def test_the_largest_legal_messages_are_read_whole():
    chat = {"messages": [{"role": "user", "content": "a"}] * limits.MAX_ITEMS}
    for message in (
        pb.TokenizeRequest(texts=["a" * limits.MAX_TEXT_BYTES] * 4, chats=[chat] * 64),
        pb.GenerateRequest(token_ids={"ids": [150_000] * limits.MAX_CALL_TOKENS}, top_p=0.5),
        TranscribeRequest(audio=bytes(40 << 20), config={"start": 1.5}),
    ):
        assert await parse(type(message), message.SerializeToString(), CONTEXT) == message


@given(st.binary(max_size=40))
def test_any_bytes_are_counted_or_malformed(data):
    with contextlib.suppress(DecodeError):
        assert not list(count_fields(data, pb.ExchangeRequest.DESCRIPTOR))
