import json
import os
import pty
import re
import subprocess

import numpy as np
import pytest

from tests.support import speech
from tests.support.processes import TOKENLOOM, environment, run
from tests.support.tiny_whisper import save_whisper

FIRST, SECOND = speech.CLEAR[0], speech.CLEAR[2]
LINES = "We are going to the market\nto buy some apples."


@pytest.fixture
def transcribe(whisper_service):
    return lambda *arguments, **extra: run(
        "transcribe", "--address", whisper_service, *arguments, **extra
    )


@pytest.fixture
def files(tmp_path):
    paths = tmp_path / "café 1.mp3", tmp_path / "empty.wav", tmp_path / "second.m4a"
    paths[0].write_bytes(speech.encode(speech.say(FIRST), "mp3", "libmp3lame", 44_100))
    paths[1].touch()
    paths[2].write_bytes(speech.encode(speech.say(SECOND), "ipod", "aac", 48_000, "stereo"))
    return paths


def test_files_are_printed_in_order_and_a_bad_one_fails_alone(transcribe, files):
    done = transcribe(*files)
    assert (done.returncode, done.stderr) == (1, f"Error: {files[1]}: the audio is empty\n")
    names, texts = zip(*(line.split(": ") for line in done.stdout.splitlines()), strict=True)
    assert names == (str(files[0]), str(files[2]))
    speech.assert_says(" ".join(texts), [FIRST, SECOND])


def test_subtitles_go_to_files_and_never_replace_one(transcribe, files, tmp_path):
    arguments = ("--format=srt", "--output-dir", tmp_path / "out", *files)
    transcribe(*arguments)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "café 1.srt",
        "second.srt",
    ]
    cues = (tmp_path / "out/café 1.srt").read_text()
    assert re.fullmatch(rf"(?i)1\n00:00:00,[01]\d\d --> 00:00:0[23],\d{{3}}\n{LINES}\n\n", cues)
    again = transcribe(*arguments)
    assert again.returncode == 2
    assert "café 1.srt exists" in again.stderr


def test_a_pipe_of_raw_samples_is_followed_live(transcribe):
    flags = ("--live", "--format=vtt", "--sample-rate=16000")
    done = transcribe(*flags, stdin=speech.recite([FIRST, SECOND]).tobytes())
    header, *cues, _ = done.stdout.split("\n\n")
    assert (header, len(cues), done.stderr) == ("WEBVTT", 2, "")
    assert re.fullmatch(rf"(?i)00:00:00\.[01]\d\d --> 00:00:0[23]\.\d{{3}}\n{LINES}", cues[0])


def test_long_audio_shows_a_progress_bar_on_a_terminal(whisper_service):
    master, slave = pty.openpty()
    done = subprocess.run(
        [TOKENLOOM, "transcribe", "--address", whisper_service],
        input=speech.encode(speech.silence(31)),
        stdout=subprocess.PIPE,
        stderr=slave,
        env=environment(TERM="xterm"),
        check=True,
    )
    assert b"Transcribing standard input" in os.read(master, 1 << 16)
    assert done.stdout == b"\n"
    os.close(master)
    os.close(slave)


@pytest.mark.integration
def test_without_an_address_it_starts_the_service(files, tmp_path):
    save_whisper(tmp_path / "model", multilingual=False)
    done = run("transcribe", "--model", tmp_path / "model", "--format=json", *files[:2])
    heard, failed = map(json.loads, done.stdout.splitlines())
    assert (heard["file"], heard["language"]) == (str(files[0]), "en")
    assert heard["usage"]["generated_tokens"] > 0
    assert failed["error"] == {"code": "INVALID_ARGUMENT", "message": "the audio is empty"}


def test_a_long_sentence_after_silence_gives_cues_that_fit_and_start_with_it(transcribe):
    text = " and ".join(sentence.rstrip(".") for sentence in speech.CLEAR[:3])
    audio = speech.encode(np.concatenate([speech.silence(10), speech.say(text)]))
    *cues, _ = transcribe("--format=srt", "--language=en", stdin=audio).stdout.split("\n\n")
    assert re.match(r"1\n00:00:(09,[5-9]|10,[0-4])", cues[0])
    texts = [cue.splitlines()[2:] for cue in cues]
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for lines in texts)
    speech.assert_says(" ".join(line for lines in texts for line in lines), [text])


def test_json_has_the_words_language_and_temperature_of_a_segment(transcribe, files):
    done = transcribe("--format=json", "--word-timestamps", "--temperature=0.125", files[0])
    (segment,) = json.loads(done.stdout)["segments"]
    assert (segment["language"], segment["temperature"], done.stderr) == ("en", 0.125, "")
    assert [word["text"].strip() for word in segment["words"]] == segment["text"].split()
