"""The gRPC answer is the specification."""

import math
from functools import partial

import openai
import pytest

from tests.support import speech
from tokenloom.client import subtitles

WAV = speech.encode(
    speech.say(speech.SENTENCES[0]), rate=96_000
)  # So that it takes several chunks.
PATH = "/v1/audio/transcriptions"


@pytest.fixture(scope="module", autouse=True)
def worker(roles):
    roles.worker("--threads=2", model=roles.whisper, wait=False)


@pytest.fixture
def transcribe(api):
    return partial(api.audio.transcriptions.create, model="whisper-1", file=WAV, language="en")


@pytest.fixture(scope="module")
def plain(grpc_client):
    return grpc_client.transcribe(WAV, language="en")


@pytest.fixture(scope="module")
def timed(grpc_client):
    return grpc_client.transcribe(WAV, language="en", timestamps=True)


def test_json_and_text(transcribe, plain):
    answer = transcribe(temperature=0)
    assert "today" in answer.text
    assert (answer.text, answer.usage.seconds) == (plain.text, math.ceil(plain.duration))
    assert transcribe(response_format="text") == plain.text + "\n"


def test_verbose_json_has_timed_segments(transcribe, timed):
    answer = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (answer.language, answer.duration, answer.text) == ("en", timed.duration, timed.text)
    assert [(each.start, each.end, each.text, each.avg_logprob) for each in answer.segments] == [
        (each.start, each.end, each.text, each.avg_logprob) for each in timed.segments
    ]


def test_subtitles(transcribe, timed):
    first = timed.segments[0]
    assert transcribe(response_format="srt").startswith(subtitles.srt_cue(1, first))
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n" + subtitles.vtt_cue(first))


def test_a_stream_adds_up_to_the_text(transcribe, plain):
    *deltas, done = transcribe(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == plain.text


def test_a_translation_with_a_prompt_and_beams(api, grpc_client):
    german = speech.encode(speech.say("Das Wetter ist heute sehr gut.", "de"))
    settings = {"prompt": "Hello.", "num_beams": 2, "language": "de"}
    (segment,) = api.audio.translations.create(
        model="whisper-1", file=german, response_format="verbose_json", extra_body=settings
    ).segments
    (expected,) = grpc_client.transcribe(
        german, translate=True, timestamps=True, **settings
    ).segments
    assert (segment.text, segment.avg_logprob) == (expected.text, expected.avg_logprob)


def test_settings_may_follow_the_file_as_curl_sends_them(web, plain):
    parts = [("file", ("a.wav", WAV)), ("language", (None, "en")), ("prompt", (None, ""))]
    assert web.post(PATH, files=parts).json()["text"] == plain.text


@pytest.mark.parametrize(
    ("settings", "param", "words"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "not supported"),
        ({"temperature": 0.4}, "temperature", "not supported"),
        ({"include": ["logprobs"]}, "include", "not supported"),
        ({"response_format": "diarized_json"}, "response_format", "not supported"),
        ({"response_format": "srt", "stream": True}, "stream", "only text"),
        ({"language": "xx"}, "language", "the model knows"),
        ({"model": "org/tiny"}, None, "text model"),
        ({"file": b"no audio here"}, None, "audio"),
    ],
)
def test_refusals(transcribe, settings, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        transcribe(**settings)
    assert caught.value.param == param


def test_a_body_that_is_no_whole_form_with_one_file_is_refused(web):
    def problem(**body):
        response = web.post(PATH, **body)
        assert response.status_code == 400
        return response.json()["error"]["message"]

    assert "multipart/form-data" in problem(json={})
    assert problem(files={"language": (None, "en")}) == "file is required"
    assert problem(files=[("file", WAV), ("file", WAV)]) == "file is given twice"
    cut = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + WAV[:9000]
    for kind in ("multipart/form-data; boundary=b", "multipart/form-data"):
        assert "not a whole" in problem(content=cut, headers={"Content-Type": kind})
