"""The flags that set a transcription's fields, whose ranges the gateway checks, and cue limits."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast, get_args

import click

from tokenloom.cli import options
from tokenloom.cli.options import count, number, option
from tokenloom.cli.text_input import check_argument
from tokenloom.client import subtitles
from tokenloom.client.subtitles import RANGES, CueLimits
from tokenloom.client.transcripts import Encoding, TranscribeOptions

_setting = partial(options.setting, CueLimits)
flags = options.group(
    option("--language", metavar="CODE", show_default="detect it", help="What is spoken."),
    option("--translate", is_flag=True, help="Write English, whatever is spoken."),
    option("--prompt", help="Text that seems to come before, to suggest names and style."),
    option("--timestamps", is_flag=True, help="Split even a short clip into timed segments."),
    option("--word-timestamps", is_flag=True, help="Give the times of each word, in text or JSON."),
    number("--temperature", "Of the first try at each window, from 0 to 1.  [default: 0]"),
    count(
        "--num-beams",
        "Search with this many beams.  [default: 5 for a file of over 30 s, otherwise 1]",
    ),
    number(
        "--no-speech-threshold",
        "Above this chance of no speech, unsure text is dropped.  [default: 0.6]",
    ),
    number("--start", "Seconds of each file to pass over."),
    option("--previous-language", metavar="CODE", help="What was spoken before --start."),
    option("--fingerprint", help="Take answers only from a worker with this fingerprint."),
    count("--sample-rate", "The files are raw PCM at this rate."),
    count("--channels", "Of raw PCM.  [default: 1]"),
    option(
        "--encoding", type=click.Choice(get_args(Encoding)), help="Of raw PCM.  [default: s16le]"
    ),
)
cue_flags = options.group(
    _setting(
        "--max-line-width",
        "Characters in a line of subtitles. Wide ones, as in Chinese, count double.",
        type=click.IntRange(*RANGES["max_line_width"]),
    ),
    _setting(
        "--max-line-count",
        "Lines in a cue of subtitles.",
        type=click.IntRange(*RANGES["max_line_count"]),
    ),
    _setting(
        "--max-cue-seconds",
        "How long a cue of subtitles may stay.",
        type=options.Number(*RANGES["max_cue_seconds"]),
    ),
)


def cue_limits(values: Mapping[str, Any], kind: str) -> CueLimits:
    for name in RANGES:
        if kind not in subtitles.FORMATS and options.on_command_line(name):
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} shapes subtitles; give --format srt or vtt too.")
    return options.settings_from(CueLimits, values)


def transcribe_options(values: Mapping[str, Any], kind: str) -> TranscribeOptions:
    if values["sample_rate"] is None and (values["channels"] or values["encoding"]):
        raise click.UsageError(
            "--channels and --encoding describe raw PCM; give --sample-rate too."
        )
    chosen = {name: values[name] for name in TranscribeOptions.__optional_keys__ - {"model"}}
    chosen["prompt"] = check_argument(chosen["prompt"] or "")
    chosen["word_timestamps"] |= kind in subtitles.FORMATS
    return cast(TranscribeOptions, chosen)
