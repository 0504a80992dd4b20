"""Live audio is decoded as it comes, and a caller that runs ahead is made to wait."""

import asyncio
import threading

import pytest

from tests.support import speech
from tests.support.processes import wait_until
from tokenloom.runtime.errors import RequestError
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.speech.audio.feed import Feed

PCM = RawPcm(sample_rate=speech.RATE)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    wait_until(lambda: not any(t.name.startswith("audio") for t in threading.enumerate()), 10)


@pytest.mark.integration
@pytest.mark.parametrize(
    "form",
    [None, ("wav", "pcm_s16le", 48_000), ("webm", "libopus", 48_000), ("ogg", "libopus", 48_000)],
)
async def test_samples_come_before_the_stream_ends(form):
    spoken = speech.passage(1)
    data = speech.encode(spoken, *form, seekable=False) if form else spoken.tobytes()
    half, go_on, feed = len(data) // 2, asyncio.Event(), Feed()

    async def chunks():
        for start in range(0, half, 333):
            yield data[start : min(start + 333, half)]
        await go_on.wait()
        yield data[half:]

    with feed.filled_from(chunks(), None if form else PCM):
        async with asyncio.timeout(20):
            await feed.wait_for_more_than(speech.RATE * 0.9)
            go_on.set()
            await feed.wait_for_more_than(2 * len(spoken))
    assert abs(len(feed) - len(spoken)) < speech.RATE / 20


async def test_a_caller_that_runs_ahead_is_not_read():
    sent, feed = [], Feed()

    async def endless():
        while True:
            sent.append(10)
            yield speech.silence(10).tobytes()

    with feed.filled_from(endless(), PCM):
        await feed.wait_for_more_than(60 * speech.RATE)
        await asyncio.sleep(0.1)
        assert sum(sent) <= 90
        feed.drop(len(feed))
        await feed.wait_for_more_than(50 * speech.RATE)
    await asyncio.sleep(0.01)


@pytest.mark.parametrize(("data", "cause"), [(b"", "is empty"), (b"hello " * 99, "is text")])
async def test_a_stream_that_is_not_audio_is_refused(data, cause):
    async def chunks():
        yield data

    feed = Feed()
    with feed.filled_from(chunks(), None), pytest.raises(RequestError, match=cause):
        await feed.wait_for_more_than(0)
