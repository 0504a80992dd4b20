"""`tokenloom transcribe`."""

import os
import queue
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click
import grpc

from tokenloom.cli import connection, reporting, transcribe_flags
from tokenloom.cli.options import option
from tokenloom.cli.printing import write, write_json
from tokenloom.cli.transcript_output import SUFFIXES, json_record, render, with_warnings, write_new
from tokenloom.client import subtitles
from tokenloom.client.results import TokenloomError
from tokenloom.client.subtitles import CueLimits
from tokenloom.client.transcripts import Transcription
from tokenloom.runtime.errors import FatalError

DEFAULT_MODEL = "openai/whisper-base"
_FILES_AT_ONCE = 16
_LONG_SECONDS = 30

Deltas = Iterator[Transcription]


@click.command()
@click.argument(
    "files",
    nargs=-1,
    metavar="FILE...",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
@option(
    "--format", "kind", type=click.Choice(list(SUFFIXES)), default="text", help="What to print."
)
@option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a file for each FILE here. None is ever replaced.",
)
@option("--live", is_flag=True, help="Follow one FILE, such as a microphone's pipe, as it comes.")
@transcribe_flags.cue_flags
@transcribe_flags.flags
@connection.flags_with(DEFAULT_MODEL)
def transcribe(
    files: tuple[str, ...], kind: str, output_dir: Path | None, live: bool, **flags: Any
) -> int:
    """Print what is said in each FILE, or in standard input.

    WAV, FLAC, MP3, Ogg, M4A, WebM and others are told by their content. The files run as one batch
    and are printed in order.
    """
    files = files or ("-",)
    _check(files, kind, output_dir, live)
    limits = transcribe_flags.cue_limits(flags, kind)
    targets = _targets(files, output_dir, SUFFIXES[kind]) if output_dir else [None] * len(files)
    settings: dict[str, Any] = {**transcribe_flags.transcribe_options(flags, kind)}
    settings["timeout"] = flags["timeout"]
    if not flags["address"]:
        flags["model"] = flags["model"] or DEFAULT_MODEL
    with connection.connect(flags) as client:
        if live:
            _follow(files[0], kind, limits, partial(client.transcribe_live, **settings))
            return 0

        def stream(name: str) -> Deltas:
            audio = sys.stdin.buffer if name == "-" else name
            return client.transcribe_stream(audio, partials=False, **settings)

        pool = ThreadPoolExecutor(_FILES_AT_ONCE)
        try:
            streams = [_in_background(pool, partial(stream, name)) for name in files]
            several = len(files) > 1
            jobs = zip(files, streams, targets, strict=True)
            return max([_deliver(*job, kind, limits, labelled=several) for job in jobs])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _check(files: tuple[str, ...], kind: str, output_dir: Path | None, live: bool) -> None:
    if "-" in files and sys.stdin.isatty():
        raise click.UsageError("Give a FILE, or pipe audio in.")
    if files.count("-") > 1:
        raise click.UsageError("Standard input can be read only once.")
    if live and (len(files) > 1 or output_dir):
        raise click.UsageError("--live follows one FILE and prints to standard output.")
    if len(files) > 1 and kind in subtitles.FORMATS and not output_dir:
        raise click.UsageError(f"Each FILE needs a .{kind} file of its own; give --output-dir.")


def _targets(files: Iterable[str], folder: Path, suffix: str) -> list[Path]:
    sources: dict[Path, str] = {}
    for name in files:
        target = folder / (("stdin" if name == "-" else Path(name).stem) + suffix)
        if target in sources:
            raise click.UsageError(
                f"{sources[target]} and {name} would both be written to {target}."
            )
        if os.path.lexists(target):
            raise click.UsageError(f"{target} exists; remove it, or give another --output-dir.")
        sources[target] = name
    folder.mkdir(parents=True, exist_ok=True)
    return list(sources)


def _in_background(pool: ThreadPoolExecutor, stream: Callable[[], Deltas]) -> Deltas:
    deltas: queue.SimpleQueue[Transcription | None] = queue.SimpleQueue()

    def fill() -> None:
        try:
            for delta in stream():
                deltas.put(delta)
        finally:
            deltas.put(None)

    def read() -> Deltas:
        yield from iter(deltas.get, None)
        filling.result()

    filling = pool.submit(fill)
    return read()


def _deliver(
    name: str, deltas: Deltas, target: Path | None, kind: str, limits: CueLimits, labelled: bool
) -> int:
    """Prints or saves one file's text, and returns the exit status that it calls for."""
    name = _shown(name)
    reporter, task = reporting.current(), f"Transcribing {_printable(name)}"

    def with_progress() -> Deltas:
        for delta in with_warnings(_printable(name), deltas):
            yield delta
            if delta.duration > _LONG_SECONDS:
                reporter.progress(task, int(delta.position), int(delta.duration))

    try:
        if target:
            write_new(target, "".join(render(kind, limits, name, with_progress())).encode())
        else:
            label = f"{name}: " if labelled else ""
            for lines in render(kind, limits, name, with_progress(), label):
                if sys.stdout.isatty():
                    reporter.progress(task, 1, 1)  # Clears the bar from the screen.
                write(lines)
    except TokenloomError as error:
        if error.code is not grpc.StatusCode.INVALID_ARGUMENT:
            raise  # It is not this file's fault, so the others would fail too.
        reporter.failed(f"{_printable(name)}: {error.message}")
        if kind == "json" and not target:
            write_json({"file": name, "error": {"code": error.code.name, "message": error.message}})
        return 1
    except FatalError as error:  # The next file may be smaller, or its name free.
        reporter.failed(_printable(str(error)))
        return 1
    finally:
        reporter.progress(task, 1, 1)
    return 0


def _follow(
    name: str, kind: str, limits: CueLimits, listen: Callable[[Iterable[bytes]], Deltas]
) -> None:
    """JSON has a line for each change. Otherwise a terminal shows the guess under the text."""

    def chunks() -> Iterator[bytes]:
        with open(0 if name == "-" else name, "rb", buffering=0) as file:
            yield from iter(partial(file.read, 1 << 16), b"")

    def show(guess: str) -> None:
        if sys.stderr.isatty():
            line = _printable(" ".join(guess.split()))[-shutil.get_terminal_size().columns // 2 :]
            click.echo(f"\r\x1b[K{click.style(line, dim=True)}", err=True, nl=False)

    def with_guesses() -> Deltas:
        try:
            for delta in listen(chunks()):
                show("")
                yield delta
                show(delta.partial.text if delta.partial else "")
        finally:
            show("")

    deltas = listen(chunks()) if kind == "json" else with_guesses()
    deltas = with_warnings(_printable(_shown(name)), _stopped_between(deltas))
    texts: Iterator[str]
    if kind == "json":
        news = (each for each in deltas if each.segments or each.partial or each.usage)
        texts = (json_record(click.format_filename(name), delta) for delta in news)
    else:
        texts = render(kind, limits, name, deltas)
    for text in texts:
        write(text)


def _stopped_between(deltas: Deltas) -> Deltas:
    """Ctrl-C and SIGTERM wait until a delta is printed, so that no final text is lost."""
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    waiting: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def postpone(number: int, frame: object) -> None:
        waiting.append(number)
        restore()  # A second one ends even a write that is stuck.

    for delta in deltas:
        for number in usual:
            signal.signal(number, postpone)
        try:
            yield delta
        finally:
            restore()
        while waiting:
            signal.raise_signal(waiting.pop())


def _shown(name: str) -> str:
    return "standard input" if name == "-" else click.format_filename(name)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
