"""Files that are joined end to end are all heard, or refused as such."""

import pytest

from tests.gateway.speech.audio.files import decode, decode_live, mux, wav
from tests.support import speech
from tokenloom.runtime.errors import RequestError

pytestmark = pytest.mark.integration
FRAGMENTED = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000"}
PIPED = {"seekable": False}
HEARD = [
    ("wav", "pcm_s16le", PIPED),
    ("au", "pcm_s16be", {}),
    ("caf", "pcm_s16le", PIPED),
    ("flac", "flac", {}),
    ("mp3", "libmp3lame", {}),
    ("ogg", "libopus", {}),
    ("ogg", "flac", {}),
    ("webm", "libopus", {}),
    ("webm", "libopus", PIPED),
    ("matroska", "pcm_s16le", {}),
    ("avi", "pcm_s16le", {}),
    ("adts", "aac", {}),
    ("mpeg", "mp2", {}),
    ("mpegts", "aac", {}),
]
REFUSED = [
    ("wav", "pcm_s16le", {}),
    ("wav", "pcm_s16le", {"rf64": "always"}),
    ("wav", "pcm_s32le", PIPED),
    ("wav", "adpcm_ima_wav", {}),
    ("w64", "pcm_s16le", {}),
    ("aiff", "pcm_s16be", {}),
    ("caf", "pcm_s16le", {}),
    ("mp4", "aac", FRAGMENTED),
    ("flv", "aac", {}),
    ("asf", "wmav2", {}),
]


def make(form, seconds=3, rate=speech.RATE):
    container, codec, options = form
    return mux([speech.passage(2)[: seconds * speech.RATE]], container, codec, rate, **options)


@pytest.mark.parametrize("form", HEARD, ids=str)
def test_files_that_can_be_read_on_are_all_heard(heard, form):
    assert 5 <= len(heard(make(form) + make(form, 2))) / speech.RATE + 0.01 < 5.3


@pytest.mark.parametrize("form", REFUSED, ids=str)
def test_files_that_cannot_be_read_on_are_refused(heard, form):
    assert len(heard(make(form))) > 2.9 * speech.RATE
    with pytest.raises(RequestError, match="several files joined end to end"):
        heard(make(form) + make(form, 2))


@pytest.mark.parametrize(
    "form", [("ipod", "aac", {}), ("caf", "alac", {}), ("wv", "wavpack", {})], ids=str
)
def test_files_that_are_never_live_are_refused_too(form):
    assert len(decode(make(form))) > 2.9 * speech.RATE
    with pytest.raises(RequestError, match="several files joined end to end"):
        decode(make(form) * 2)


@pytest.mark.parametrize("form", HEARD, ids=str)
def test_a_second_file_at_another_rate_is_never_garbled(heard, form):
    try:
        seconds = len(heard(make(form) + make(form, 2, 48_000))) / speech.RATE
    except RequestError as error:
        assert "joined end to end" in str(error)  # noqa: PT017
    else:
        assert 4.99 < seconds < 5.3


@pytest.mark.parametrize("form", HEARD + REFUSED, ids=str)
@pytest.mark.parametrize("second", [("ipod", "aac", {}), ("aiff", "pcm_s16be", {})], ids=str)
def test_a_second_file_in_another_format_is_refused(heard, form, second):
    with pytest.raises(RequestError, match="joined end to end"):
        heard(make(form) + make(second))


@pytest.mark.parametrize("between", [b"TAG" + bytes(125), bytes(9_001)], ids=["tag", "zeros"])
def test_a_second_file_is_found_behind_what_follows_the_first(heard, between):
    for second in (wav(speech.passage(1)), make(("mp3", "libmp3lame", {}))):
        with pytest.raises(RequestError, match="joined end to end"):
            heard(wav(speech.passage(1)) + between + second)


def test_a_broadcast_whose_audio_moves_to_another_track_is_refused(heard):
    data = make(("mpegts", "aac", {})) + make(("mpegts", "aac", {"mpegts_start_pid": "500"}), 6)
    with pytest.raises(RequestError, match="goes on in another track"):
        heard(data)


def test_a_header_that_comes_byte_by_byte_is_found():
    with pytest.raises(RequestError, match="joined end to end"):
        decode_live(make(("mp4", "aac", FRAGMENTED), 1) * 2, most=1)
