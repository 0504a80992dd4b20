"""The gRPC answer is the specification."""

import contextlib
import json
import math
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import openai
import pytest

from tests.support import speech
from tests.support.scripted_speech import segment as said
from tokenloom import to_subtitles
from tokenloom.v1.transcription_pb2 import TranscribeResponse
from tokenloom_gateway.http.audio import AudioRoutes
from tokenloom_gateway.http.uploads import Form

PATH = "/v1/audio/transcriptions"
SRT = {"response_format": "srt"}


@cache
def wav():
    """Its rate is so high that it takes several chunks."""
    return speech.encode(speech.say(speech.SENTENCES[0]), rate=96_000)


@pytest.fixture(scope="module", autouse=True)
def worker(roles):
    roles.worker("--threads=2", model=roles.whisper, wait=False)


@pytest.fixture
def transcribe(api):
    return partial(api.audio.transcriptions.create, model="whisper-1", file=wav(), language="en")


@pytest.fixture(scope="module")
def plain(grpc_client):
    return grpc_client.transcribe(wav(), language="en")


@pytest.fixture(scope="module")
def timed(grpc_client):
    return grpc_client.transcribe(wav(), language="en", timestamps=True)


@pytest.fixture(scope="module")
def worded(grpc_client):
    return grpc_client.transcribe(wav(), language="en", word_timestamps=True)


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
    assert answer.words is None


@pytest.mark.parametrize("granularities", [["word"], ["segment", "word"]])
def test_verbose_json_has_timed_words(transcribe, worded, granularities):
    answer = transcribe(response_format="verbose_json", timestamp_granularities=granularities)
    assert [word.word for word in answer.words] == worded.text.split()
    assert [(word.start, word.end) for word in answer.words] == [
        (word.start, word.end) for segment in worded.segments for word in segment.words
    ]


def test_a_segment_tells_the_temperature_that_was_asked_for(transcribe, grpc_client):
    (segment,) = transcribe(response_format="verbose_json", temperature=0.125).segments
    (same,) = grpc_client.transcribe(
        wav(), language="en", timestamps=True, temperature=0.125
    ).segments
    assert (segment.temperature, segment.language, segment.unreliable) == (0.125, "en", False)
    assert segment.text == same.text
    assert segment.compression_ratio == same.compression_ratio > 0


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles(transcribe, worded, kind):
    assert transcribe(response_format=kind) == to_subtitles(worded, kind)
    for limits in ({"max_line_width": 20, "max_line_count": 1}, {"max_cue_seconds": 1.25}):
        cut = transcribe(response_format=kind, extra_body=limits)
        assert cut == to_subtitles(worded, kind, **limits)
        assert cut.count("-->") > 1


def test_a_stream_adds_up_to_the_text(transcribe, plain):
    *deltas, done = transcribe(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == plain.text


def test_a_translation_with_a_prompt_and_beams(api, grpc_client):
    german = speech.encode(speech.say("Das Wetter ist heute sehr gut.", "de"))
    settings = {"prompt": "Hello.", "num_beams": 2, "language": "de"}
    answer = api.audio.translations.create(
        model="whisper-1", file=german, response_format="verbose_json", extra_body=settings
    )
    (segment,) = answer.segments
    assert (answer.language, segment.language) == ("english", "de")
    (expected,) = grpc_client.transcribe(
        german, translate=True, timestamps=True, **settings
    ).segments
    assert (segment.text, segment.avg_logprob) == (expected.text, expected.avg_logprob)


async def reply_to(segments, **fields):
    """Calls the route with a transcriber that hears these segments."""

    async def stream(*call):
        for each in segments:
            yield TranscribeResponse(text=each["text"], segments=[each])

    answer = AsyncMock(return_value=TranscribeResponse(segments=segments))
    uploads = SimpleNamespace(received=lambda *call: contextlib.nullcontext(Form(fields, None)))
    _, route = AudioRoutes(SimpleNamespace(stream=stream, answer=answer), uploads).table[PATH]
    await route(None, None, reply := AsyncMock())
    if "stream" in fields:
        return json.loads(reply.event.call_args_list[-2].args[0])
    return reply.json.call_args.args[0]


async def test_unreliable_ranges_are_named_only_when_there_are_any():
    fine, loops = said("Fine.", 0), [said("no no", at, 1, unreliable=True) for at in (1, 4, 50)]
    for fields in ({}, {"stream": "true"}):
        assert "unreliable" not in await reply_to([fine], **fields)
        answer = await reply_to([fine, *loops], **fields)
        assert answer["unreliable"] == [{"start": 1, "end": 6}, {"start": 50, "end": 52}]
    verbose = await reply_to([fine, *loops], response_format="verbose_json")
    assert [each["unreliable"] for each in verbose["segments"]] == [False, True, True, True]


def test_settings_may_follow_the_file_as_curl_sends_them(web, plain):
    parts = [("file", ("a.wav", wav())), ("language", (None, "en")), ("prompt", (None, ""))]
    assert web.post(PATH, files=parts).json()["text"] == plain.text


@pytest.mark.parametrize(
    ("settings", "param", "words"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "needs .* verbose_json"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities", "not supported"),
        ({"temperature": 1.5}, "temperature", "from 0 to 1"),
        ({"temperature": "warm"}, "temperature", "must be a number"),
        ({"extra_body": {"max_line_count": 1}}, "max_line_count", "needs .* srt or vtt"),
        (SRT | {"extra_body": {"max_line_width": 0}}, "max_line_width", "from 10 to 200"),
        (SRT | {"extra_body": {"max_line_count": 1.5}}, "max_line_count", "must be an integer"),
        (SRT | {"extra_body": {"max_cue_seconds": "1e999"}}, "max_cue_seconds", "from 1 to 30"),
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
    assert problem(files=[("file", wav()), ("file", wav())]) == "file is given twice"
    cut = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + wav()[:9000]
    for kind in ("multipart/form-data; boundary=b", "multipart/form-data"):
        assert "not a whole" in problem(content=cut, headers={"Content-Type": kind})
