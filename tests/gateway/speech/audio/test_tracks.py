"""The default track is heard, unless it has no sound and another has."""

import io

import numpy as np
import pytest

from tests.gateway.speech.audio.files import assert_sounds_like, decode, decode_live, mux
from tests.support import speech
from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.speech.audio.ffmpeg import decode_file

MKV = ("matroska", "pcm_s16le")
LENGTH = 4 * speech.RATE
QUIET = speech.silence(4)


@pytest.fixture(scope="module")
def spoken(integration):
    return speech.passage(2)[:LENGTH]


@pytest.fixture(scope="module")
def dubbed(integration):
    return speech.passage(2, first=6)[:LENGTH]


def hiss(decibels):
    return np.random.default_rng(0).normal(0, 32768 * 10 ** (decibels / 20), LENGTH)


def test_a_second_track_that_is_the_default_is_heard(heard, spoken):
    assert np.array_equal(heard(mux([QUIET, spoken], *MKV, marks=[None, "default"])), spoken)


@pytest.mark.parametrize("form", [MKV, ("mov", "pcm_s16le"), ("mp4", "flac")], ids=str)
@pytest.mark.parametrize("default", [0, 1, 2])
def test_among_audible_tracks_the_default_is_heard(spoken, dubbed, form, default):
    tracks = [spoken if index == default else dubbed for index in range(3)]
    marks = ["default" if index == default else None for index in range(3)]
    assert np.array_equal(decode(mux(tracks, *form, marks=marks)), spoken)


@pytest.mark.parametrize("marks", [(None, None), ("default", "default"), ("default", None)])
def test_a_silent_track_is_passed_over_whatever_is_marked(heard, spoken, marks):
    assert_sounds_like(heard(mux([QUIET, spoken], *MKV, marks=marks))[-LENGTH:], spoken)


@pytest.mark.parametrize(
    "form",
    [("mov", "pcm_s16le"), ("avi", "pcm_s16le"), ("ogg", "flac"), ("mpegts", "mp2")],
    ids=str,
)
def test_a_silent_track_is_passed_over_in_any_container(spoken, form):
    assert np.array_equal(decode(mux([QUIET, QUIET, spoken], *form)), decode(mux([spoken], *form)))


@pytest.mark.parametrize(
    "empty",
    [hiss(-85), hiss(-48), QUIET + 900, hiss(-20) * (np.arange(LENGTH) < 4_000), QUIET[:1]],
    ids=["dither", "open input", "offset", "click", "one sample"],
)
@pytest.mark.parametrize("gain", [1, 0.02])
def test_a_track_that_is_nearly_silent_is_passed_over(spoken, empty, gain):
    assert_sounds_like(decode(mux([empty, gain * spoken], *MKV)), spoken)


def test_a_default_that_is_quiet_or_starts_late_is_still_the_one(spoken, dubbed):
    for default in ((0.02 * spoken).round(), np.concatenate([speech.silence(40), spoken])):
        assert np.array_equal(decode(mux([default, dubbed], *MKV)), default)


def test_live_audio_goes_back_to_the_default_once_that_is_heard(spoken, dubbed):
    late = np.concatenate([QUIET, spoken])
    samples = decode_live(mux([late, np.tile(dubbed, 2)], *MKV))
    assert np.array_equal(samples[-LENGTH:], spoken)


def test_a_description_for_the_blind_is_not_the_first_choice(heard, spoken, dubbed):
    samples = heard(mux([dubbed, spoken], "mpegts", "mp2", marks=["visual_impaired", None]))
    assert np.array_equal(samples[-LENGTH // 2 :], decode(mux([spoken], "mpegts", "mp2"))[-32_000:])


def test_a_track_whose_channels_cancel_is_not_silent(spoken, dubbed):
    assert_sounds_like(decode(mux([np.stack([spoken, -spoken], 1), dubbed], *MKV)), spoken)


def with_an_unknown_first_codec(*tracks):
    return mux(tracks, *MKV).replace(b"A_PCM/INT/LIT", b"A_NOT/YET/OUT", 1)


def test_a_track_that_cannot_be_decoded_is_passed_over(heard, spoken, dubbed):
    assert np.array_equal(heard(with_an_unknown_first_codec(dubbed, spoken)), spoken)


def test_a_track_that_fails_to_decode_is_passed_over(heard, spoken, dubbed):
    data = mux([dubbed, spoken], *MKV).replace(b"A_PCM/INT/LIT", b"A_TRUEHD\0\0\0\0\0", 1)
    assert np.array_equal(heard(data)[-LENGTH:], spoken)


def test_silence_is_no_answer_while_a_track_cannot_be_decoded(heard, spoken):
    with pytest.raises(RequestError, match="cannot be decoded"):
        heard(with_an_unknown_first_codec(spoken, QUIET))


def test_silent_tracks_give_silence(heard):
    assert np.array_equal(heard(mux([QUIET, QUIET], *MKV)), QUIET)


def test_of_hundreds_of_tracks_only_so_many_are_listened_to(spoken):
    def decode_counting(index, marks=()):
        tracks = [spoken[:8_000] if at == index else QUIET[:8_000] for at in range(300)]
        file = io.BytesIO(mux(tracks, *MKV, marks=marks))
        return b"".join(decode_file(file, None, listened.append))

    listened = []
    assert decode_counting(31) == spoken[:8_000].tobytes()
    assert len(listened) <= 1 + 32 * 6  # Once for the header, and once for each packet.
    assert decode_counting(299, [None] * 299 + ["default"]) == spoken[:8_000].tobytes()
    with pytest.raises(RequestError, match="300 audio tracks, and the 32 that were tried"):
        decode_counting(299)
