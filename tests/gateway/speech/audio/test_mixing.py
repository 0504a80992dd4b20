"""Speech survives the mix whatever the channels' phase, and ordinary stereo gives its mean."""

import numpy as np
import pytest

from tests.gateway.speech.audio.files import decode, decode_live, interleave, mux, wav
from tests.support import speech
from tokenloom.v1.transcription_pb2 import RawPcm


@pytest.fixture(scope="module")
def spoken(integration):
    return speech.passage(2) / 2


@pytest.fixture(params=["file", "live file", "live raw"])
def mixed(request):
    def mix(*channels):
        if request.param != "live raw":
            return (decode if request.param == "file" else decode_live)(wav(*channels)) * 1.0
        pcm = RawPcm(sample_rate=speech.RATE, channels=len(channels))
        return decode_live(interleave(*channels).tobytes(), pcm) * 1.0

    return mix


def noise(like, decibels, seed):
    return np.random.default_rng(seed).normal(0, like.std() * 10 ** (decibels / 20), len(like))


def tone(like, hertz):
    return np.sin(2 * np.pi * hertz * np.arange(len(like)) / speech.RATE) * like.std() * 2**0.5


def share(spoken, samples):
    """The gain with which the speech is in the samples."""
    return samples[: len(spoken)] @ spoken / (spoken @ spoken)


def test_a_channel_and_its_inverse_give_the_speech(mixed, spoken):
    assert (mixed(spoken, -spoken) - spoken).std() < spoken.std() / 300


@pytest.mark.parametrize(("left", "right"), [(1, -0.9), (0.9, -1), (1, -0.5), (0.5, -1), (1, -0.2)])
def test_an_inverse_with_another_gain_keeps_the_speech(mixed, spoken, left, right):
    samples = mixed(left * spoken, right * spoken)
    assert share(spoken, samples) > 0.39
    assert np.corrcoef(samples, spoken)[0, 1] > 0.99


@pytest.mark.parametrize("decibels", [-30, -10])
def test_an_inverse_with_noise_of_its_own_keeps_the_speech(mixed, spoken, decibels):
    samples = mixed(spoken + noise(spoken, decibels, 1), noise(spoken, decibels, 2) - spoken)
    assert share(spoken, samples) > 0.9


def test_a_file_keeps_speech_that_is_no_louder_than_its_noise(spoken):
    samples = decode(wav(spoken + noise(spoken, 0, 1), noise(spoken, 0, 2) - spoken))
    assert share(spoken, samples * 1.0) > 0.9


@pytest.mark.parametrize(
    ("notes", "gain"), [((50,), 3), ((60, 180), 1), ((131, 262, 330, 392, 523), 0.1)], ids=str
)
def test_inverted_speech_is_heard_through_hum_or_a_chord_in_phase(mixed, spoken, notes, gain):
    under = gain * sum(tone(spoken, hertz) / (1 + (hertz == 180)) for hertz in notes)
    assert share(spoken, mixed(under + spoken, under - spoken)) > 0.8


@pytest.mark.parametrize("sides", [(1, 1), (1, 0), (0, 1)])
def test_a_sound_that_cancels_does_not_take_the_speech_with_it(mixed, spoken, sides):
    whistle = 2 * tone(spoken, 1_000)
    samples = mixed(sides[0] * spoken + whistle, sides[1] * spoken - whistle)
    assert abs(share(spoken, samples)) > 0.2


def test_only_the_part_that_is_inverted_is_mixed_another_way(mixed, spoken):
    whole = np.tile(spoken.round(), 3)
    samples = mixed(whole, whole * np.repeat([1, -1, 1], len(spoken)))
    before, inverted, after = np.split(samples, 3)
    assert np.array_equal(before, spoken.round())
    assert share(spoken, inverted) > 0.99
    assert np.array_equal(after[3 * speech.RATE :], spoken.round()[3 * speech.RATE :])


@pytest.mark.parametrize(
    "gains", [(0, 0, 1, 0, 0, -1), (1, -1, 1, -1, 1, -1), (1, 1, 1, -1, 1, 1), (1, -0.5, -0.5)]
)
def test_speech_survives_among_many_channels(mixed, spoken, gains):
    channels = [gain * spoken + noise(spoken, -40, seed) for seed, gain in enumerate(gains)]
    assert share(spoken, mixed(*channels)) > 0.6


@pytest.mark.parametrize(
    "form", [("mp3", "libmp3lame", 44_100), ("ogg", "libopus", 48_000), ("ipod", "aac", 44_100)]
)
def test_an_inverse_survives_lossy_coding(spoken, form):
    samples = decode(mux([interleave(spoken, -spoken)], *form)) * 1.0
    assert share(spoken[:-500], samples) > 0.9


def test_ordinary_stereo_gives_the_mean(mixed, spoken):
    other = np.resize(speech.passage(2, first=5), len(spoken)) / 2
    for left, right in [
        (spoken, spoken),
        (spoken, 0 * spoken),
        (spoken, other),
        (spoken + other / 3, spoken / 3 + other),
        (noise(spoken, 0, 1), noise(spoken, 0, 2)),
    ]:
        assert np.array_equal(mixed(left, right), interleave(left, right).mean(axis=1).round())


def test_a_file_from_spaced_microphones_gives_the_mean(spoken):
    pair = spoken, np.roll(spoken, 3)
    assert np.array_equal(decode(wav(*pair)), interleave(*pair).mean(axis=1).round())


def test_a_moment_that_cancels_in_part_leaves_a_file_as_it_is(spoken):
    left = noise(spoken, 0, 1)
    right = left.copy()
    right[5_120:6_144] *= -0.5
    assert np.array_equal(decode(wav(left, right)), interleave(left, right).mean(axis=1).round())


def test_a_change_of_mix_makes_no_click(mixed, spoken):
    swell = np.arange(len(spoken)) // 3_000 % 2 * (np.arange(len(spoken)) > speech.RATE)
    whistle = tone(spoken, 500) * np.convolve(swell, np.hanning(400) / 200, "same") / 4
    steady = 12_000
    samples = mixed(steady + whistle, steady - whistle)
    assert samples.min() < steady / 2
    assert abs(np.diff(samples)).max() < abs(np.diff(whistle)).max() + steady / 100


def test_chunks_make_no_difference(spoken):
    data = wav(spoken + noise(spoken, -5, 1), noise(spoken, -5, 2) - spoken)
    for most in (7, 4_099):
        assert np.array_equal(decode_live(data, most=most), decode(data))
