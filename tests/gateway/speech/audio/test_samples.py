"""Raw PCM gives the same samples on any processor, and from wherever a call is resumed."""

import ctypes
from pathlib import Path

import av
import numpy as np
import pytest

from tests.gateway.speech.audio.files import (
    Trickle,
    assert_sounds_like,
    decode,
    decode_live,
    interleave,
)
from tests.support import speech
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.speech.audio.ffmpeg import decode_stream
from tokenloom_gateway.speech.audio.mixing import FRAME

RATES = [8_000, 11_025, 16_000, 22_050, 44_100, 48_000, 96_000]


def restless(rate, channels):
    """Two seconds of noise, whose channels go in and out of phase."""
    left, own = np.random.default_rng(rate).normal(0, 4_000, (2, 2 * rate))
    right = left * np.sin(np.arange(2 * rate) / rate * 30) + own / 4
    return interleave(*[left, right][:channels])


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("channels", [1, 2])
def test_a_resumed_stream_gives_the_samples_of_the_unbroken_one(rate, channels):
    sent, pcm = restless(rate, channels), RawPcm(sample_rate=rate, channels=channels)
    unbroken = decode_live(sent.tobytes(), pcm)
    assert len(unbroken) == 2 * speech.RATE
    for frames in (1, 2, 3, 4, 5, 23, 41):
        position = frames * FRAME / speech.RATE
        resumed = decode_live(sent[round(position * rate) :].tobytes(), pcm, position, most=5_001)
        assert np.array_equal(resumed, unbroken[frames * FRAME :])


@pytest.mark.integration
def test_a_resampled_stream_is_ahead_by_about_a_millisecond():
    spoken = speech.passage(1)
    live = decode_live(np.repeat(spoken, 3).tobytes(), RawPcm(sample_rate=48_000))
    assert_sounds_like(live, spoken[18:])


def test_stereo_waits_for_two_frames_more_than_mono_at_most():
    def behind(channels):
        pipe, count = Trickle(restless(16_000, channels).tobytes(), most=64), 0
        for block in decode_stream(pipe, RawPcm(sample_rate=16_000, channels=channels)):
            count += len(block) // 2
            yield pipe.tell() // (2 * channels) - count

    assert max(behind(2)) < max(behind(1)) + 2 * FRAME


@pytest.fixture
def without_vector_instructions():
    maps = Path("/proc/self/maps")
    names = [name for name in maps.read_text().split() if "libavutil" in name and "/av" in name]
    library = ctypes.CDLL(names[0])
    assert library.avutil_version() >> 16 == av.library_versions["libavutil"][0]
    yield lambda: library.av_force_cpu_flags(0)
    library.av_force_cpu_flags(-1)


@pytest.mark.parametrize("rate", [8_000, 44_100, 48_000])
@pytest.mark.parametrize("encoding", ["s16le", "f32le"])
def test_resampling_does_not_depend_on_the_processor(without_vector_instructions, rate, encoding):
    sent = restless(rate, 2)
    data = (sent if encoding == "s16le" else (sent / 32768).astype("<f4")).tobytes()
    pcm = RawPcm(sample_rate=rate, channels=2, encoding=encoding)
    usual = decode(data, pcm)
    without_vector_instructions()
    assert np.array_equal(decode(data, pcm), usual)
