"""whisper-base on audio like real recordings: pauses, noises, changes of level and language."""

import asyncio
import difflib
from itertools import groupby

import grpc
import numpy as np
import pytest
import torch
import transformers

from tests.support import recordings
from tests.support.forked import ForkedDeployment
from tests.support.recordings import NOISES, samples_of
from tests.support.speech import RATE, WHISPER_BASE, encode, passage, say, silence, words
from tokenloom import AsyncClient
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.client.transcripts import join
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom.v1.transcription_pb2_grpc import TranscriptionServiceStub

ENGLISH = "We are going to the market to buy some apples."
GERMAN = (
    "Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen mit den Kindern in den Garten. "
    "Am Abend kochen wir eine Suppe."
)


@pytest.fixture(scope="module")
def address(integration):
    with ForkedDeployment() as deployment:
        deployment.serve("--model", WHISPER_BASE, "--threads=2")
        yield deployment.address


@pytest.fixture
async def client(address):
    async with AsyncClient(address) as client:
        yield client


def german():
    return say(GERMAN, "de", 145)


async def live(client, samples, **options):
    async def speaker():
        yield samples.tobytes()

    deltas = client.transcribe_live(speaker(), sample_rate=RATE, **options)
    return join([delta async for delta in deltas])


def languages(answer):
    return [language for language, _ in groupby(each.language for each in answer.segments)]


def assert_nothing_lost_or_invented(answer, sentences):
    """The model may mishear words, but each sentence has its text and no word lies outside one."""
    left = [word for segment in answer.segments for word in segment.words]
    for sentence in sentences:
        inside = [w for w in left if sentence.start - 0.4 <= w.start <= w.end <= sentence.end + 0.4]
        text = "".join(word.text for word in inside)
        heard, spoken = " ".join(words(text)), " ".join(words(sentence.text))
        assert difflib.SequenceMatcher(None, heard, spoken).ratio() > 0.6, (heard, spoken)
        assert 0.7 < len(heard) / len(spoken) < 1.3, (heard, spoken)
        left = [word for word in left if word not in inside]
    assert left == []


@pytest.mark.parametrize("seed", range(8))
async def test_no_sentence_is_lost_and_none_invented(client, seed):
    samples, sentences = recordings.recording(100 + seed, (15, 28, 45, 70)[seed % 4])
    answer = await client.transcribe(encode(samples), word_timestamps=True)
    assert_nothing_lost_or_invented(answer, sentences)
    assert languages(answer) == ["en"]


async def test_one_word_answers_between_long_pauses_are_kept_in_their_places(client):
    texts = ["Yes.", ENGLISH, "No.", "Stop.", ENGLISH, "Yes.", "Yes.", "Yes."]
    sounds = [np.concatenate([silence(3), say(text)]) for text in texts]
    answer = await client.transcribe(encode(samples_of(*sounds)), word_timestamps=True)
    edges = np.cumsum([0, *map(len, sounds)]) / RATE + 2.5
    starts = [word.start for segment in answer.segments for word in segment.words]
    assert np.histogram(starts, edges)[0].tolist() == [len(words(each)) for each in texts]


async def test_live_audio_loses_and_invents_no_sentence(client):
    samples, sentences = recordings.recording(200, 30)
    assert_nothing_lost_or_invented(await live(client, samples, word_timestamps=True), sentences)


async def test_sixteen_sentences_that_are_nearly_alike_are_all_written(client):
    numbers = (*range(20, 100, 10), *range(11, 19))
    sounds = []
    for count, number in enumerate(numbers, 1):
        voice, level = ("en-us", 0.14) if count % 2 else ("en-us+f3", 0.7)
        spoken = say(f"There are {number} people waiting in the station this morning.", voice, 140)
        sounds += spoken * level, silence(1 + count % 3)
    answer = await client.transcribe(encode(samples_of(*sounds)))
    assert [words(answer.text).count(each) for each in ("there", "waiting", "morning")] == [16] * 3
    assert not any(each.unreliable or each.temperature for each in answer.segments)


@pytest.mark.parametrize("noise", NOISES)
async def test_noise_gives_no_text_whatever_the_prompt_and_asks_no_worker(client, noise):
    samples, prompt = samples_of(NOISES[noise](40)), "Glossary: Zorblax, Quenthil."
    for answer in (
        await client.transcribe(encode(samples[: 20 * RATE])),
        await client.transcribe(encode(samples), prompt=prompt),
        await live(client, samples, prompt=prompt),
    ):
        assert (answer.segments, answer.language, answer.usage.prompt_tokens) == ([], "", 0)
        assert answer.position == answer.duration


@pytest.mark.parametrize("seconds", [20, 32])
async def test_the_language_is_detected_on_speech_and_not_on_a_ringing_phone(client, seconds):
    answer = await client.transcribe(encode(samples_of(NOISES["beeps"](seconds), german())))
    assert answer.language == "de"
    assert answer.segments[0].start == pytest.approx(seconds, abs=0.3)


@pytest.mark.parametrize("pause", [0, 18], ids=["inside a window", "between windows"])
async def test_a_change_of_language_is_followed(client, pause):
    samples = samples_of(passage(4 + pause // 6), silence(pause), german())
    answer = await client.transcribe(encode(samples), timestamps=True)
    assert (answer.language, languages(answer)) == ("en", ["en", "de"])
    assert "Kindern" in "".join(each.text for each in answer.segments if each.language == "de")


async def test_a_short_phrase_changes_no_language_in_a_call_or_after_a_resume(client):
    thanks = samples_of(say("Guten Morgen.", "de"), silence(1))
    assert languages(await live(client, thanks)) == ["de"]
    assert languages(await live(client, thanks, previous_language="en")) == ["en"]
    samples = samples_of(say(ENGLISH), silence(1), thanks, say(ENGLISH), silence(1), german())
    assert languages(await live(client, samples)) == ["en", "de"]


async def test_a_segment_starts_when_its_speech_does(client):
    answer = await client.transcribe(encode(samples_of(silence(10), say(ENGLISH), silence(10))))
    (segment,) = answer.segments
    assert (segment.start, segment.end) == pytest.approx((10, 12.5), abs=0.3)


@pytest.mark.parametrize(("seconds", "default", "other"), [(30, 1, 5), (30.1, 5, 1)])
async def test_only_a_file_of_over_30_seconds_is_searched_with_beams(
    client, seconds, default, other
):
    data = encode(recordings.recording(1, 31)[0][: round(seconds * RATE)])
    unset, same, different = [
        (await client.transcribe(data, num_beams=beams)).segments
        for beams in (None, default, other)
    ]
    assert unset == same != different


async def test_a_call_that_resumes_at_any_position_gives_the_same_segments(client):
    data = encode(samples_of(recordings.recording(300, 50)[0], german(), say(ENGLISH)))
    deltas = [each async for each in client.transcribe_stream(data, partials=False)]
    deltas = [delta for delta in deltas if delta.segments]
    assert len(deltas) > 1
    for count, delta in enumerate(deltas, 1):
        rest = await client.transcribe(data, start=delta.position, previous_language=delta.language)
        assert rest.segments == [each for later in deltas[count:] for each in later.segments]


async def test_live_audio_that_resumes_with_its_voice_state_goes_on_the_same(address):
    samples = samples_of(passage(3) + recordings.hiss(len(passage(3)) / RATE, 1500))

    async def deltas(**config):
        config |= {"pcm": {"sample_rate": RATE}, "language": "en"}
        audio = samples[round(config.get("start", 0) * RATE) :].tobytes()
        async with grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
            request = pb.TranscribeRequest(config=config, audio=audio)
            call = TranscriptionServiceStub(channel).TranscribeLive(iter([request]))
            return [(d.position, d.voice_state, d.segments[:]) async for d in call if d.voice_state]

    (position, state, _), *rest = await deltas()
    assert any(segments for _, _, segments in rest)
    assert await deltas(start=position, voice_state=state) == rest
    with pytest.raises(grpc.RpcError, match="voice_state is not one that an answer gave"):
        await deltas(voice_state=b"x")


async def test_draws_are_the_same_alone_and_in_a_crowd(client):
    data = encode(passage(2))
    alone = await client.transcribe(data, temperature=0.9)
    crowd = await asyncio.gather(*(client.transcribe(data, temperature=t) for t in (0.9, 0, 0.5)))
    assert crowd[0].segments == alone.segments != crowd[1].segments
    assert alone.segments[0].temperature >= np.float32(0.9)


async def test_word_times_are_those_of_transformers(client, one_thread):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER_BASE)
    processor = transformers.AutoProcessor.from_pretrained(WHISPER_BASE)
    errors = []
    for samples in (passage(5, 2), passage(5, 9, pause=0)):
        inputs = processor(
            samples / 32768, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
        )
        with torch.inference_mode():
            options = {"return_timestamps": True, "return_token_timestamps": True}
            out = model.generate(**inputs, **options, language="en")
        answer = await client.transcribe(encode(samples), word_timestamps=True)
        tokens, times = out["sequences"][0].tolist(), out["token_timestamps"][0].tolist()
        assert [token for each in answer.segments for token in each.token_ids] == tokens
        expected = []
        for at, token in enumerate(tokens):
            text = processor.decode([token], skip_special_tokens=True)
            if text.startswith(" "):
                expected.append(times[at - 1 : at + 1])
            elif text.isalnum():
                expected[-1][1] = times[at]
        found = [(word.start, word.end) for each in answer.segments for word in each.words]
        errors += np.abs(np.subtract(found, expected)).max(axis=1).tolist()
        assert all("".join(w.text for w in each.words) == each.text for each in answer.segments)
    assert np.mean(np.less_equal(errors, 0.1)) >= 0.95
