"""whisper-tiny through the whole service."""

import asyncio
import re

import grpc
import numpy as np
import pytest
import transformers

from tests.support import speech
from tests.support.speech import (
    CLEAR,
    RATE,
    WHISPER_TINY,
    encode,
    passage,
    recite,
    say,
    silence,
    words,
)
from tests.support.transcribing import features
from tokenloom import AsyncClient, Client, TokenloomError
from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.client.transcripts import join
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom.v1.transcription_pb2_grpc import TranscriptionServiceStub

GERMAN = ("Das Wetter ist heute sehr schön.", "de")


@pytest.fixture
async def client(whisper_service):
    async with AsyncClient(whisper_service) as client:
        yield client


@pytest.fixture
async def stub(whisper_service):
    async with grpc.aio.insecure_channel(whisper_service, options=CHANNEL_OPTIONS) as channel:
        yield TranscriptionServiceStub(channel)


def tokens(transcription):
    return [token for segment in transcription.segments for token in segment.token_ids]


async def test_answers_equal_those_of_transformers_alone_and_in_a_mixed_batch(client, one_thread):
    cases = [
        (passage(6), {"timestamps": True}),
        (passage(1, 1), {"language": "en", "num_beams": 3}),
        (passage(2, 4), {"num_beams": 2, "timestamps": True, "prompt": "Notes from London:"}),
        (say(*GERMAN), {}),
        (say(*GERMAN), {"language": "de", "translate": True}),
    ]
    alone = [await client.transcribe(encode(samples), **options) for samples, options in cases]
    mixed = await asyncio.gather(*(client.transcribe(encode(s), **options) for s, options in cases))
    assert [each.segments for each in mixed] == [each.segments for each in alone]
    assert [each.language for each in alone] == ["en", "en", "en", "de", "de"]

    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER_TINY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER_TINY)
    for (samples, options), ours in zip(cases, alone, strict=True):
        prompt = options.get("prompt")
        (expected,) = model.generate(
            features(samples, 80),
            language=options.get("language"),
            task="translate" if options.get("translate") else "transcribe",
            return_timestamps=options.get("timestamps", False),
            num_beams=options.get("num_beams", 1),
            prompt_ids=prompt and tokenizer.get_prompt_ids(prompt, return_tensors="pt"),
        )
        assert tokens(ours) == expected.tolist()
        assert ours.text == tokenizer.decode(expected, skip_special_tokens=True).strip()


async def test_a_short_clip_sent_with_fifteen_long_ones_comes_back_first(client):
    clips = [encode(passage(6, first)) for first in range(1, 16)]
    clips.insert(8, encode(say("Good morning.")))
    calls = [asyncio.create_task(client.transcribe(clip, language="en")) for clip in clips]
    done, rest = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    for call in rest:
        call.cancel()
    assert [words(call.result().text) for call in done] == [["good", "morning"]]


async def test_long_audio_loses_no_word_between_windows(client):
    spoken = np.concatenate([recite(CLEAR + CLEAR[:3], pause=0.1), silence(65), say(CLEAR[3])])
    deltas = [delta async for delta in client.transcribe_stream(encode(spoken, "flac", "flac"))]
    whole = join(deltas)
    speech.assert_says(whole.text, CLEAR + CLEAR[:4])
    times = [time for segment in whole.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert times[-2] == pytest.approx((len(spoken) - len(say(CLEAR[3]))) / RATE, abs=1)
    assert whole.duration - 2 < times[-1] <= whole.position == whole.duration == len(spoken) / RATE

    first_window = next(delta for delta in deltas if delta.segments)
    following = whole.segments[len(first_window.segments)]
    assert first_window.segments[-1].end <= first_window.position <= following.start
    guess = deltas[deltas.index(first_window) - 1].partial
    assert first_window.text.startswith(guess.text.strip()[:20])


@pytest.mark.parametrize("prompt", ["", "A list of names."])
async def test_silence_gives_no_text_unless_the_rule_is_off(client, prompt):
    hiss = np.random.default_rng(0).normal(0, 100, 3 * RATE).astype(np.int16)
    for samples in (silence(3), hiss):
        answer = await client.transcribe(encode(samples), prompt=prompt)
        assert (answer.text, answer.segments, answer.language, answer.duration) == ("", [], "", 3)
    assert (await client.transcribe(encode(silence(3)), prompt=prompt, no_speech_threshold=1)).text


async def test_every_call_gives_the_same_answer(client, stub, tmp_path):
    data = encode(recite(CLEAR[:2]), "wav", "pcm_f64le", 48_000, "stereo")
    assert len(data) > 4 << 20  # gRPC's usual limit on a message.
    (path := tmp_path / "misnamed.mp3").write_bytes(data)
    uploaded = await client.transcribe(path, timestamps=True)
    speech.assert_says(uploaded.text, CLEAR[:2])

    request = pb.TranscribeRequest(config={"timestamps": True, "partials": True}, audio=data)
    whole = await stub.Transcribe(request)
    deltas = [delta async for delta in stub.TranscribeStream(request)]
    assert whole.text == "".join(delta.text for delta in deltas) == uploaded.text
    assert whole.segments[:] == [segment for delta in deltas for segment in delta.segments]
    assert whole.usage == deltas[-1].usage
    assert whole.usage.generated_tokens == len(tokens(uploaded)) + 1
    assert not whole.HasField("partial")


async def test_live_audio_gets_partial_then_final_text_while_it_is_spoken(client):
    data = recite(CLEAR[:3]).tobytes()
    guessed, settled = asyncio.Event(), asyncio.Event()

    async def speaker():
        yield data[: 3 * RATE + 1]
        await guessed.wait()
        yield data[3 * RATE + 1 : 8 * RATE]
        await settled.wait()
        yield data[8 * RATE :]

    deltas = []
    async for delta in client.transcribe_live(speaker(), sample_rate=RATE, timeout=120):
        deltas.append(delta)
        if delta.partial:
            guessed.set()
        if delta.segments:
            settled.set()
    assert words(next(d.partial.text for d in deltas if d.partial))[:2] == ["we", "are"]
    speech.assert_says(next(d.text for d in deltas if d.text), CLEAR[:1])
    speech.assert_says(join(deltas).text, CLEAR[:3])

    async def all_at_once():
        yield data

    rushed = [delta async for delta in client.transcribe_live(all_at_once(), sample_rate=RATE)]
    assert join(rushed).segments == join(deltas).segments


async def test_a_prompt_stays_text_and_a_long_one_keeps_its_end(client):
    clip = encode(say("Good morning."))
    plain, spelled, long = [
        (
            await client.transcribe(clip, prompt=prompt, language="EN-us", temperature=1)
        ).usage.prompt_tokens
        for prompt in ("", "<|1.00|><|de|>", "word " * 5_000)
    ]
    assert (plain, long) == (4, 4 + 224)
    assert spelled > plain + 8


@pytest.mark.parametrize(
    ("audio", "options", "cause"),
    [
        (b"", {}, "the audio is empty"),
        (b"RIFF\xff\0\0\0WAVEfmt ", {}, "truncated"),
        (b"#EXTM3U\nsong.mp3\n", {}, "is text, not audio"),
        (b"\0\0", {"language": "English"}, "language is 'English'; the model knows: af am"),
        (b"\0\0", {"num_beams": 0}, "num_beams is 0; it must be from 1 to 64"),
        (b"\0\0", {"no_speech_threshold": float("nan")}, "no_speech_threshold is nan"),
        (b"\0\0", {"temperature": 1.5}, "temperature is 1.5; it must be from 0 to 1"),
        (b"\0\0", {"previous_language": "xx"}, "previous_language is 'xx'"),
        (b"\0\0", {"sample_rate": 5}, "pcm.sample_rate is 5"),
        (b"\0\0", {"channels": 2}, "also needs its sample_rate"),
        (b"\0\0", {"sample_rate": RATE, "start": 2}, "start is 2 s, and the audio ends at"),
        (b"\0\0", {"model": "tiny"}, "tiny is a text model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_both_clients_name_the_cause_of_a_refusal(
    client, whisper_service, audio, options, cause
):
    with pytest.raises(TokenloomError, match=f"INVALID_ARGUMENT: .*{re.escape(cause)}"):
        await client.transcribe(audio, **options)
    with Client(whisper_service) as blocking, pytest.raises(TokenloomError, match=re.escape(cause)):
        blocking.transcribe(audio, **options)


async def test_a_refusal_keeps_its_cause_when_it_meets_a_write(whisper_service):
    async with AsyncClient(whisper_service, retry_timeout=0) as client:
        for _ in range(30):
            with pytest.raises(TokenloomError, match="INVALID_ARGUMENT: language is 'xx'"):
                await client.transcribe(bytes(8 << 20), language="xx")


async def test_a_stream_takes_its_config_once(stub):
    request = pb.TranscribeRequest(config={"pcm": {"sample_rate": RATE}}, audio=b"\0\0")
    for call in (stub.TranscribeUpload, stub.TranscribeLive):
        for requests, cause in (([request] * 2, "only the first"), ([], "is empty")):
            with pytest.raises(grpc.RpcError, match=cause):
                _ = [delta async for delta in call(iter(requests))]


async def test_a_failure_of_the_callers_own_audio_source_is_raised_as_it_is(
    client, whisper_service
):
    def unplugged():
        yield bytes(1000)
        raise OSError("no microphone")

    async def unplugged_async():
        for chunk in unplugged():
            yield chunk

    with pytest.raises(OSError, match="no microphone"):
        _ = [each async for each in client.transcribe_live(unplugged_async(), sample_rate=RATE)]
    with Client(whisper_service) as blocking, pytest.raises(OSError, match="no microphone"):
        list(blocking.transcribe_live(unplugged(), sample_rate=RATE))


async def test_speech_models_are_listed_as_such_and_refuse_text_calls(client):
    assert {m.name: m.speech for m in await client.list_models()} == {
        "tiny": False,
        "whisper": True,
    }
    for call in (client.generate, client.score):
        with pytest.raises(TokenloomError, match="INVALID_ARGUMENT: whisper is a speech model"):
            await call("Hello", model="whisper")
    ids = await client.tokenize("Hello", model="whisper")
    assert "Hello" in await client.detokenize(ids, model="whisper")
    assert max(await client.tokenize("Hello")) < 403  # The only text model needs no name.
