"""The flags that set a transcription's fields. The gateway checks their ranges."""

from collections.abc import Mapping
from typing import Any, cast, get_args

import click

from tokenloom.cli import options
from tokenloom.cli.options import option
from tokenloom.cli.request_flags import COUNT
from tokenloom.cli.text_input import check_argument
from tokenloom.client.transcripts import Encoding, TranscribeOptions

flags = options.group(
    option("--language", metavar="CODE", show_default="detect it", help="What is spoken."),
    option("--translate", is_flag=True, help="Write English, whatever is spoken."),
    option("--prompt", help="Text that seems to come before, to suggest names and style."),
    option("--timestamps", is_flag=True, help="Split even a short clip into timed segments."),
    option("--word-timestamps", is_flag=True, help="Give the times of each word, in text or JSON."),
    option(
        "--temperature",
        type=float,
        metavar="X",
        help="Of the first try at each window, from 0 to 1.  [default: 0]",
    ),
    option("--num-beams", type=COUNT, help="Search with this many beams."),
    option(
        "--no-speech-threshold",
        type=float,
        metavar="X",
        help="Above this chance of no speech, unsure text is dropped.  [default: 0.6]",
    ),
    option("--start", type=float, metavar="X", help="Seconds of each file to pass over."),
    option("--previous-language", metavar="CODE", help="What was spoken before --start."),
    option("--fingerprint", help="Take answers only from a worker with this fingerprint."),
    option("--sample-rate", type=COUNT, help="The files are raw PCM at this rate."),
    option("--channels", type=COUNT, help="Of raw PCM.  [default: 1]"),
    option(
        "--encoding", type=click.Choice(get_args(Encoding)), help="Of raw PCM.  [default: s16le]"
    ),
)


def transcribe_options(values: Mapping[str, Any]) -> TranscribeOptions:
    if values["sample_rate"] is None and (values["channels"] or values["encoding"]):
        raise click.UsageError(
            "--channels and --encoding describe raw PCM; give --sample-rate too."
        )
    chosen = {name: values[name] for name in TranscribeOptions.__optional_keys__ - {"model"}}
    chosen["prompt"] = check_argument(chosen["prompt"] or "")
    chosen["timestamps"] |= values["kind"] in ("srt", "vtt")
    return cast(TranscribeOptions, chosen)
