"""Turns a transcription's deltas into text, SRT, VTT or JSON, and saves them in a new file."""

import contextlib
import dataclasses
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenloom.cli.printing import json_line
from tokenloom.client import subtitles, transcripts
from tokenloom.client.subtitles import CueLimits
from tokenloom.client.transcripts import Segment, Transcription, UnreliableRanges
from tokenloom.runtime.errors import FatalError

SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}

log = logging.getLogger(__name__)


def render(
    kind: str, limits: CueLimits, name: str, deltas: Iterable[Transcription], label: str = ""
) -> Iterator[str]:
    """Yields whole lines. In text, `label` starts each of them."""
    if kind == "json":
        yield json_record(name, transcripts.join(deltas))
    elif kind in subtitles.FORMATS:
        yield from subtitles.stream(deltas, kind, limits)
    else:
        segment = None
        for segment in (each for delta in deltas for each in delta.segments):
            yield "".join(f"{label}{line}\n" for line in _text_lines(segment))
        if not segment:
            yield f"{label}\n"


def _text_lines(segment: Segment) -> list[str]:
    timed = [f"{w.start:.2f}\t{w.end:.2f}\t{' '.join(w.text.split())}" for w in segment.words]
    return timed or [" ".join(segment.text.split())]


def json_record(name: str, transcription: Transcription) -> str:
    record = dataclasses.asdict(transcription)
    del record["position"], record["request_id"]
    if not transcription.partial:
        del record["partial"]
    return json_line({"file": name} | record)


def with_warnings(name: str, deltas: Iterable[Transcription]) -> Iterator[Transcription]:
    """Passes the deltas on, and warns of each unreliable range once its end is known."""

    def warn(ranges: Iterable[tuple[float, float]]) -> None:
        for times in ranges:
            start, end = (subtitles.clock(round(time * 1000)) for time in times)
            log.warning("%s: the text from %s to %s is unreliable", name, start, end)

    unreliable = UnreliableRanges()
    try:
        for delta in deltas:
            warn(unreliable.add(delta))
            yield delta
    finally:
        warn(unreliable.finish())


def write_new(path: Path, data: bytes) -> None:
    """Whole or not at all, and never over another file. A kill may leave a hidden draft."""
    draft = path.with_name(f".tokenloom-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)  # Unlike a rename, it fails if the name is taken.
        except OSError:
            _claim_and_rename(draft, path)
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _claim_and_rename(draft: Path, path: Path) -> None:
    """For file systems without hard links, such as FAT. It too fails if the name is taken."""
    path.touch(exist_ok=False)
    try:
        draft.replace(path)
    except BaseException:
        if draft.exists():
            path.unlink()
        raise
