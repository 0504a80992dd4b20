"""What `tokenloom transcribe` makes of answers that the test writes."""

import json
import signal
import subprocess
import threading

import pytest

from tests.support.processes import TOKENLOOM, environment, run
from tests.support.scripted_speech import Script, segment

pytestmark = pytest.mark.integration
END = {"position": 100, "duration": 100, "usage": {}}
LONG = "She opened the window, looked at the garden, and called her brother."


def transcribe(answers, *flags):
    with Script(answers).served() as address:
        return run("transcribe", "--address", address, *flags, stdin=b"audio")


def test_word_times_are_a_line_each_in_text_and_a_list_in_json():
    said = segment("Guten Tag.", 1, language="de", temperature=0.5, compression_ratio=1.5)
    answers = [{"segments": [said], **END}]
    assert transcribe(answers).stdout == "Guten Tag.\n"
    timed = transcribe(answers, "--word-timestamps")
    assert timed.stdout == "1.00\t1.40\tGuten\n1.40\t1.80\tTag.\n"
    record = json.loads(transcribe(answers, "--word-timestamps", "--format=json").stdout)
    rest = {"token_ids": [], "avg_logprob": 0, "no_speech_prob": 0, "unreliable": False}
    assert record["segments"] == [said | rest]


def test_subtitles_ask_for_words_and_keep_to_the_flags():
    answers = [{"segments": [segment(LONG, 0)], **END}]
    narrow = transcribe(answers, "--format=srt", "--max-line-width=24", "--max-line-count=1")
    assert narrow.stdout == (
        "1\n00:00:00,000 --> 00:00:01,600\nShe opened the window,\n\n"
        "2\n00:00:01,600 --> 00:00:03,200\nlooked at the garden,\n\n"
        "3\n00:00:03,200 --> 00:00:04,800\nand called her brother.\n\n"
    )
    assert transcribe(answers, "--format=srt", "--max-cue-seconds=2").stdout == narrow.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--format=srt", "--max-line-width=0"], "'--max-line-width': 0 is not in the range"),
        (["--format=vtt", "--max-cue-seconds=nan"], "nan is not a finite number"),
        (["--max-line-count=1"], "--max-line-count shapes subtitles"),
    ],
)
def test_a_bad_limit_is_refused(flags, words):
    done = transcribe([END], *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--format=text"],
        ["--format=json"],
        ["--format=srt", "--output-dir={}"],
        ["--live", "--format=vtt"],
        ["--live", "--format=json"],
    ],
)
def test_each_unreliable_range_gets_one_warning(flags, tmp_path):
    def loop(start):
        return segment("no no no no no", start, unreliable=True)

    answers = [
        {"segments": [segment("Fine.", 0), loop(1)], "position": 3},
        {"segments": [loop(4), segment("Fine.", 6), loop(7), loop(70)], "position": 72},
        {"position": 72, "usage": {}},
    ]
    done = transcribe(answers, *(flag.format(tmp_path) for flag in flags))
    assert done.returncode == 0
    assert [line.split(" ", 1)[1] for line in done.stderr.splitlines()] == [
        f"warning: standard input: the text from 00:{start}.000 to 00:{end}.000 is unreliable"
        for start, end in [("00:01", "00:06"), ("00:07", "00:09"), ("01:10", "01:12")]
    ]


def test_live_cues_come_as_they_are_final_and_ctrl_c_loses_none():
    segments = [segment("This is a whole sentence.", 0), segment("and this is not", 9)]
    hold = threading.Event()
    answers = [
        {"segments": segments, "position": 11, "duration": 11},
        lambda: hold.wait(60),
        END,
    ]
    with Script(answers).served() as address:
        command = [TOKENLOOM, "transcribe", "--address", address, "--live", "--format=srt"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment()) as process:
            first = [process.stdout.readline() for _ in range(4)]
            process.send_signal(signal.SIGINT)
            rest = process.stdout.read()
        hold.set()
    assert first[2] == b"This is a whole sentence.\n"
    assert rest == b"2\n00:00:09,000 --> 00:00:10,600\nand this is not\n\n"
    assert process.returncode == 130


def test_a_file_that_does_not_fit_is_named_and_blocks_no_later_run(tmp_path):
    answers = [{"segments": [segment(LONG, 5 * index) for index in range(19)], **END}]
    with Script(answers).served() as address:
        command = [TOKENLOOM, "transcribe", "--address", address, "--output-dir", tmp_path]
        limited = ["sh", "-c", 'ulimit -f 1; exec "$@"', "sh", *command]
        done = subprocess.run(limited, input="", capture_output=True, text=True, env=environment())
    problem = f"Error: cannot write {tmp_path}/stdin.txt: File too large\n"
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (1, problem, [])
    assert transcribe(answers, "--output-dir", tmp_path).returncode == 0
    assert (tmp_path / "stdin.txt").read_text() == f"{LONG}\n" * 19


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    target = tmp_path / "stdin.txt"
    done = transcribe([lambda: target.write_text("theirs"), END], "--output-dir", tmp_path)
    assert (done.returncode, done.stderr) == (1, f"Error: cannot write {target}: File exists\n")
    assert target.read_text() == "theirs"
