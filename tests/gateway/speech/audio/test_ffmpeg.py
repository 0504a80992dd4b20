"""Files as people have them give the same samples, and broken ones say what is wrong."""

import io
import socket
import struct
import wave

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.speech.audio.files import assert_sounds_like, decode, decode_live
from tests.support import speech
from tokenloom.runtime.errors import RequestError
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.speech.audio.ffmpeg import check_pcm

FORMS = [
    ("wav", "pcm_s16le", 16_000, "mono"),
    ("wav", "pcm_u8", 11_025, "mono"),
    ("wav", "pcm_s24le", 48_000, "stereo"),
    ("wav", "pcm_s32le", 96_000, "7.1"),
    ("wav", "pcm_f32le", 44_100, "5.1"),
    ("wav", "pcm_f64le", 22_050, "mono"),
    ("wav", "pcm_mulaw", 8_000, "mono"),
    ("wav", "pcm_alaw", 8_000, "stereo"),
    ("wav", "adpcm_ima_wav", 22_050, "mono"),
    ("aiff", "pcm_s16be", 44_100, "stereo"),
    ("flac", "flac", 44_100, "stereo"),
    ("mp3", "libmp3lame", 44_100, "stereo"),
    ("ogg", "libopus", 48_000, "mono"),
    ("ipod", "aac", 44_100, "stereo"),
    ("ipod", "alac", 44_100, "mono"),
    ("webm", "libopus", 48_000, "stereo"),
]
forms = pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))


@pytest.fixture(scope="module")
def spoken(integration):
    return speech.passage(1)


@forms
def test_every_common_form_gives_the_speech(spoken, form):
    assert_sounds_like(decode(speech.encode(spoken, *form)), spoken)


@forms
@pytest.mark.parametrize("kept", [30, 0.5, 0.85])
def test_a_truncated_file_is_called_so(spoken, form, kept):
    data = speech.encode(spoken, *form)
    with pytest.raises(RequestError, match="truncated"):
        decode(data[: kept if kept > 1 else int(len(data) * kept)])


def test_samples_at_the_models_own_rate_are_untouched(spoken):
    for data in (speech.encode(spoken), speech.encode(spoken, "flac", "flac")):
        assert np.array_equal(decode(data), spoken)
    assert np.array_equal(decode(spoken.tobytes(), RawPcm(sample_rate=16_000)), spoken)


def test_raw_samples_are_read_as_they_are_described(spoken):
    stereo = np.repeat(spoken / 32768, 2).astype("<f4")
    pcm = RawPcm(sample_rate=16_000, channels=2, encoding="f32le")
    assert np.array_equal(decode(stereo.tobytes(), pcm), spoken)
    assert_sounds_like(decode(np.repeat(spoken, 3).tobytes(), RawPcm(sample_rate=48_000)), spoken)


def test_floats_that_are_no_sound_do_not_spread():
    values = np.array([np.nan, np.inf, -7, 0.5], "<f4").tobytes()
    decoded = decode(values, RawPcm(sample_rate=16_000, encoding="f32le"))
    assert decoded.tolist() == [0, 32767, -32768, 16384]


@pytest.mark.parametrize(("channels", "used"), [(2, 1), (6, 3), (19, 18)])
def test_speech_on_any_one_channel_is_heard(spoken, channels, used):
    tracks = np.zeros((len(spoken) * 2, channels), np.int16)
    tracks[:, used] = np.repeat(spoken, 2)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, 32_000, 0, "NONE", ""))
        writer.writeframes(tracks.tobytes())
    assert_sounds_like(decode(file.getvalue()), spoken)


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0xFFFF_FFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(spoken, size):
    data = bytearray(speech.encode(spoken))
    struct.pack_into("<I", data, data.index(b"data") + 4, size)
    assert np.array_equal(decode(data), spoken)


@pytest.mark.parametrize("form", [("webm", "libopus", 48_000), ("mp3", "libmp3lame", 24_000)])
def test_a_recording_that_states_no_length_is_whole(spoken, form):
    assert len(decode(speech.encode(spoken, *form, seekable=False))) >= len(spoken)


@pytest.mark.integration
def test_an_m4a_with_its_index_last_says_why_it_cannot_be_live():
    data = speech.encode(speech.passage(5), "ipod", "aac", 44_100)
    with pytest.raises(RequestError, match=r"MP4 or M4A .* live"):
        decode_live(data)


def test_mp3_files_joined_end_to_end_are_all_heard(spoken):
    parts = [speech.encode(spoken, "mp3", "libmp3lame", rate) for rate in (44_100, 22_050)]
    assert abs(len(decode(b"".join(parts))) - 2 * len(spoken)) < speech.RATE / 4


@forms
def test_a_tag_after_the_end_is_passed_over(spoken, form):
    assert_sounds_like(decode(speech.encode(spoken, *form) + b"TAG" + b"a" * 125), spoken)


def test_a_wav_whose_size_counts_its_header_is_whole(spoken):
    assert np.array_equal(decode(speech.encode(spoken)[:-44]), spoken[:-22])


def test_a_webm_that_breaks_off_inside_is_refused(spoken):
    data = bytearray(speech.encode(spoken, "webm", "libopus", 48_000))
    data[3_000:6_000] = bytes(3_000)
    with pytest.raises(RequestError, match="damaged: it ends after"):
        decode(data)


def test_a_gap_in_a_recording_keeps_later_speech_at_its_time(spoken):
    with av.open(file := io.BytesIO(), "w", format="matroska") as output:
        stream = output.add_stream("pcm_s16le", rate=speech.RATE, layout="mono")
        for second in (0, 10):
            frame = av.AudioFrame.from_ndarray(spoken[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = speech.RATE, second * speech.RATE
            output.mux(stream.encode(frame))
    assert np.array_equal(decode(file.getvalue())[10 * speech.RATE :], spoken)


def test_a_video_gives_its_sound_or_says_that_it_has_none(spoken):
    def video(sound):
        with av.open(file := io.BytesIO(), "w", format="mp4") as output:
            pictures = output.add_stream("mpeg4", rate=1, width=16, height=16)
            if sound:
                speech.add_track(output, spoken, "aac", 16_000, "mono")
            output.mux(pictures.encode(av.VideoFrame(16, 16)) + pictures.encode(None))
        return file.getvalue()

    assert_sounds_like(decode(video(sound=True)), spoken)
    with pytest.raises(RequestError, match="no audio track"):
        decode(video(sound=False))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (
            b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x80>\0\0\0}\0\0\2\0\x10\0data\0\0\0\0",
            "is empty",
        ),
        ("name,café\n".encode() * 100, "is text"),
        (b"%PDF-1.7\n\xe2\xe3" + bytes(range(256)) * 20, "not audio in a known format"),
        (np.arange(9_000, dtype="<i2").tobytes(), "for raw PCM, give its sample rate"),
    ],
    ids=["nothing", "header", "text", "document", "raw"],
)
def test_what_is_not_audio_is_named(data, cause):
    with pytest.raises(RequestError, match=cause):
        decode(data)


def test_a_playlist_opens_no_file_and_no_connection(spoken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(speech.encode(spoken, "mp3", "libmp3lame"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for place in ("a.mp3", f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"):
            for playlist in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{place}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile {place}\n",
            ):
                with pytest.raises(RequestError, match="playlist"):
                    decode(playlist.encode())
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "pcm.sample_rate is 0"),
        ({"sample_rate": 8_000, "channels": 65}, "pcm.channels is 65"),
        ({"sample_rate": 8_000, "encoding": "concat"}, "pcm.encoding is 'concat'"),
    ],
)
def test_a_bad_description_of_raw_samples_is_refused(fields, cause):
    with pytest.raises(RequestError, match=cause):
        check_pcm(RawPcm(**fields))


@pytest.fixture(scope="module")
def files(spoken):
    return [speech.encode(spoken[:4_000], *form) for form in FORMS]


@settings(max_examples=100)
@given(data=st.data(), heard=st.sampled_from([decode, decode_live]))
def test_a_damaged_file_is_read_or_refused(files, data, heard):
    damaged = bytearray(files[data.draw(st.integers(0, len(files) - 1))])
    for at in data.draw(st.lists(st.integers(-200, 200), min_size=1, max_size=4)):
        damaged[at] = data.draw(st.integers(0, 255))
    try:
        length = len(heard(damaged))
    except RequestError as error:
        assert error.code.name == "INVALID_ARGUMENT"  # noqa: PT017
    else:
        assert length < 60 * speech.RATE
