"""Audio past a header's stated end is read or refused. What else may follow it is passed over."""

import io
import struct

import av
import numpy as np
import pytest

from tests.gateway.speech.audio.files import decode, interleave, mux, wav
from tests.support import speech
from tokenloom.runtime.errors import RequestError

PLAIN = [
    ("wav", "pcm_s16le", {}),
    ("wav", "pcm_s24le", {}),
    ("wav", "pcm_f32le", {}),
    ("wav", "pcm_u8", {}),
    ("wav", "pcm_alaw", {}),
    ("wav", "pcm_s16le", {"rf64": "always"}),
    ("w64", "pcm_s16le", {}),
    ("aiff", "pcm_s16be", {}),
    ("caf", "pcm_s16le", {}),
]
PICTURE = np.random.default_rng(0).bytes(20_000)
APE = b"APETAGEX" + struct.pack("<4I8x", 2_000, len(PICTURE) + 32, 1, 0xA000_0000)
TRAILERS = {
    "zeros": bytes(90_000),
    "ID3v2": b"ID3\3\0\0\0\1\x1c\x20" + PICTURE,
    "ID3v2, cut short": b"ID3\3" + b"\xff" * 9_000,
    "APE and ID3v1": APE + PICTURE + APE + b"TAG" + b"a" * 125,
    "XML": b"<?xml version='1.0'?>" + b"<take scene='1'/>" * 900,
    "zeros and a tag": bytes(9_001) + b"TAG" + b"a" * 125,
}


@pytest.fixture(scope="module")
def spoken(integration):
    first, second = map(speech.say, speech.sentences(2))
    return np.concatenate([first, speech.silence(3), second])


def stale(spoken, seconds, container, codec, options):
    """The whole recording, behind the header that it had after that many seconds."""
    whole = mux([spoken], container, codec, **options)
    early = mux([spoken[: round(seconds * speech.RATE)]], container, codec, **options)
    with av.open(io.BytesIO(whole)) as file:
        start = next(file.demux()).pos
    return early[:start] + whole[start:], whole


@pytest.mark.parametrize("form", [*PLAIN, ("au", "pcm_s16be", {})], ids=str)
@pytest.mark.parametrize("seconds", [1, 3.5], ids=["in speech", "in silence"])
def test_plain_samples_behind_a_stale_header_are_all_read(heard, spoken, form, seconds):
    data, whole = stale(spoken, seconds, *form)
    assert np.array_equal(heard(data)[: len(spoken)], decode(whole)[: len(spoken)])


@pytest.mark.parametrize(
    ("container", "codec", "options", "mark", "at", "size"),
    [
        ("wav", "pcm_s16le", {}, b"data", 4, bytes(4)),
        ("wav", "pcm_s16le", {"rf64": "always"}, b"ds64", 8, bytes(24)),
        ("aiff", "pcm_s16be", {}, b"SSND", 4, struct.pack(">I", 8)),
        ("caf", "pcm_s16le", {}, b"data", 4, struct.pack(">Q", 4)),
        ("caf", "pcm_s16le", {}, b"data", 4, b"\xff" * 8),
    ],
)
def test_a_header_that_states_no_samples_is_not_believed(
    heard, spoken, container, codec, options, mark, at, size
):
    data = bytearray(mux([spoken], container, codec, **options))
    at += data.index(mark)
    data[at : at + len(size)] = size
    assert np.array_equal(heard(data)[: len(spoken)], spoken)


def test_a_header_that_ffmpeg_cannot_open_for_stating_no_samples_says_so(heard, spoken):
    data = bytearray(mux([spoken], "w64", "pcm_s16le"))
    struct.pack_into("<Q", data, data.index(b"data") + 16, 24)
    with pytest.raises(RequestError, match="header states no samples"):
        heard(data)


@pytest.mark.parametrize("riff_size", [36, None], ids=["both sizes", "only the samples' size"])
def test_a_stale_length_inside_a_sample_does_not_turn_the_rest_into_noise(heard, spoken, riff_size):
    data = bytearray(wav(spoken, spoken))
    struct.pack_into("<I", data, 40, 40_001)
    if riff_size:
        struct.pack_into("<I", data, 4, riff_size + 40_001)
    assert np.array_equal(heard(data), np.delete(spoken, 10_000))


def test_samples_that_spell_a_name_are_not_taken_for_a_chunk(heard, spoken):
    spelling = spoken.copy()
    spelling[10_000:10_004] = np.frombuffer(b"LOUDEST!", "<i2")
    data = bytearray(wav(spelling))
    struct.pack_into("<I", data, 40, 20_000)
    assert np.array_equal(heard(data), spelling)


@pytest.mark.parametrize(
    "form",
    [("flac", "flac"), ("mp3", "libmp3lame"), ("avi", "pcm_s16le"), ("flv", "aac")],
    ids=str,
)
def test_a_stale_length_does_not_stop_a_format_that_needs_none(heard, spoken, form):
    assert len(heard(stale(spoken, 1, *form, {})[0])) >= len(spoken)


@pytest.mark.parametrize("form", [("wav", "adpcm_ima_wav"), ("asf", "wmav2")], ids=str)
def test_coded_audio_behind_a_stale_header_is_refused(heard, spoken, form):
    with pytest.raises(RequestError, match="past the length that its header states"):
        heard(stale(spoken, 1, *form, {})[0])


def test_an_mp4_that_goes_on_past_its_index_is_refused(heard, spoken, tmp_path):
    with av.open(tmp_path / "a.m4a", "w", container_options={"movflags": "faststart"}) as output:
        speech.add_track(output, np.tile(spoken, 2), "aac", speech.RATE, "mono")
    data = (tmp_path / "a.m4a").read_bytes()
    for trailer in (b"\0\0\x4e\x28free" + PICTURE, PICTURE[:4_500], *TRAILERS.values()):
        assert np.array_equal(heard(data + trailer), decode(data))
    with pytest.raises(RequestError, match="past the length that its header states"):
        heard(data + data[-40_000:])


@pytest.mark.parametrize("form", [*PLAIN[:2], *PLAIN[5:], ("asf", "wmav2", {})], ids=str)
@pytest.mark.parametrize("trailer", TRAILERS)
def test_tags_and_padding_change_nothing(heard, spoken, form, trailer):
    data = mux([spoken[:16_001]], *form[:2], **form[2])
    assert np.array_equal(heard(data + TRAILERS[trailer]), decode(data))


@pytest.mark.parametrize("is_counted", [True, False])
def test_chunks_after_the_samples_change_nothing(heard, spoken, is_counted):
    chunks = [
        name + struct.pack("<I", 19_999) + PICTURE[:-1] + b"\0" for name in (b"id3 ", b"_PMX")
    ]
    data = bytearray(wav(spoken) + b"".join(chunks))
    if is_counted:
        struct.pack_into("<I", data, 4, len(data) - 8)
    assert np.array_equal(heard(data), spoken)
    assert np.array_equal(heard(wav(spoken) + b"JUNK\0\x20\x20\0" + b"\xff" * 9_000), spoken)


def test_an_mp3_with_a_large_tag_at_its_end_is_not_called_truncated(spoken):
    data = mux([spoken], "mp3", "libmp3lame")
    assert np.array_equal(decode(data + TRAILERS["ID3v2"])[: len(spoken)], decode(data))


def test_samples_after_a_tag_or_in_a_second_chunk_are_refused(heard, spoken):
    more = interleave(spoken).tobytes()
    for between in (TRAILERS["ID3v2"], b"data" + struct.pack("<I", len(more))):
        with pytest.raises(RequestError, match="past the length that its header states"):
            heard(wav(spoken) + between + more)
