"""A source that is slow must still show the gateway that it is there."""

import asyncio
import os

import grpc
import pytest

from tokenloom import AsyncClient, Client
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom.v1 import transcription_pb2_grpc as stubs


class Echo(stubs.TranscriptionServiceServicer):
    """Answers each chunk with its length."""

    async def TranscribeLive(self, requests, context):
        async for request in requests:
            if not request.HasField("config"):
                yield pb.TranscribeResponse(duration=len(request.audio))
        yield pb.TranscribeResponse(duration=-1, usage={})

    TranscribeUpload = TranscribeLive


@pytest.fixture
async def address():
    server = grpc.aio.server()
    stubs.add_TranscriptionServiceServicer_to_server(Echo(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


async def test_a_live_sources_empty_chunks_are_sent_and_do_not_end_it(address):
    chunks = [b"", b"ab", b"", b"", b"cdef"]

    async def source():
        for chunk in chunks:
            yield chunk

    async with AsyncClient(address) as client:
        first = [delta async for delta in client.transcribe_live(source(), sample_rate=8000)]
    with Client(address) as blocking:
        second = await asyncio.to_thread(list, blocking.transcribe_live(chunks, sample_rate=8000))
    for deltas in (first, second):
        assert [delta.duration for delta in deltas] == [0, 2, 0, 0, 4, -1]


async def test_what_a_pipe_has_is_sent_without_waiting_for_more(address):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", 0) as source:  # noqa: ASYNC230
        source.write(b"abc")
        async with AsyncClient(address) as client:
            deltas = client.transcribe_stream(pipe, timeout=30)
            assert (await anext(deltas)).duration == 3
            source.close()
            assert [delta.duration async for delta in deltas] == [-1]
