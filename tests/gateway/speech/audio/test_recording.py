"""Audio waits on bounded disk, and gives it back however the call ends."""

import asyncio
import contextlib
import tracemalloc

import numpy as np
import pytest

from tests.support import speech
from tests.support.processes import wait_until
from tokenloom.runtime.errors import FatalError, RequestError
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.speech.audio.recording import Recorder
from tokenloom_gateway.speech.audio.spool import Spool

PCM = RawPcm(sample_rate=speech.RATE)
MIB = 1 << 20


CALLER = Caller("a")


async def chunks(*parts):
    for part in parts:
        yield part


@pytest.fixture
def spool(tmp_path):
    yield (spool := Spool(tmp_path, 4 * MIB))
    wait_until(lambda: spool.room.used == 0, 10)
    assert not list(tmp_path.iterdir())


@pytest.mark.integration
async def test_chunks_split_anywhere_give_the_same_samples(spool):
    spoken = speech.passage(2)
    data = speech.encode(spoken, "flac", "flac")
    async with Recorder(spool, 1).record(
        chunks(data[:3], b"", data[3:]), None, CALLER
    ) as recording:
        assert spool.room.used == spoken.nbytes
        assert np.array_equal(await recording.read(5, len(recording)), spoken[5:])


async def test_memory_does_not_grow_with_the_length(tmp_path):
    minute = speech.silence(60).tobytes()
    tracemalloc.start()
    try:
        recorder = Recorder(Spool(tmp_path, 256 * MIB), 1)
        async with recorder.record(chunks(*[minute] * 6), PCM, CALLER) as recording:
            assert len(recording) == 6 * 60 * speech.RATE
        assert tracemalloc.get_traced_memory()[1] < 2 * len(minute)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", [("flac", "flac"), ("adts", "aac")])
async def test_audio_past_the_limit_is_refused_whether_or_not_its_header_says(spool, form):
    data = speech.encode(speech.silence(5), *form)
    with pytest.raises(RequestError, match=r"longer than the limit of 0\.001 hours"):
        async with Recorder(spool, 0.001).record(chunks(data), None, CALLER):
            pass


async def test_a_file_that_can_never_fit_is_told_from_a_spool_that_is_busy(spool):
    recorder = Recorder(spool, 1)
    with pytest.raises(RequestError, match="--spool-mib") as never:
        async with recorder.record(chunks(*[bytes(MIB)] * 3), PCM, CALLER):
            pass
    wait_until(lambda: spool.room.used == 0, 10)
    async with recorder.record(chunks(bytes(2 * MIB)), PCM, CALLER):
        with pytest.raises(RequestError, match="disk for audio in use") as busy:
            async with recorder.record(chunks(bytes(2 * MIB)), PCM, CALLER):
                pass
    assert (never.value.code.name, busy.value.code.name) == (
        "INVALID_ARGUMENT",
        "RESOURCE_EXHAUSTED",
    )


async def test_one_caller_cannot_fill_the_spool_for_another(spool):
    recorder, clip = Recorder(spool, 1), bytes(MIB // 8)
    async with contextlib.AsyncExitStack() as held:
        with pytest.raises(RequestError, match="kept for other callers"):  # noqa: PT012
            while True:
                await held.enter_async_context(recorder.record(chunks(clip), PCM, CALLER))
        await held.enter_async_context(recorder.record(chunks(clip), PCM, Caller("b")))


async def test_a_cancelled_upload_gives_its_disk_back(spool):
    async def stalled():
        yield bytes(MIB)
        assert spool.room.used == MIB
        asyncio.current_task().cancel()
        await asyncio.Future()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(Recorder(spool, 1).record(stalled(), PCM, CALLER).__aenter__())


def test_a_folder_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(FatalError, match="cannot spool audio in"):
        Spool(tmp_path / "absent", MIB)
