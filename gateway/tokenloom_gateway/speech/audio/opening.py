"""Has FFmpeg open audio from its bytes alone, or says why it cannot."""

from __future__ import annotations

import contextlib
import re
from typing import BinaryIO

from tokenloom.runtime.errors import RequestError, invalid
from tokenloom.v1.transcription_pb2 import RawPcm
from tokenloom_gateway.speech.audio import headers

with contextlib.suppress(ImportError):  # `make gpu-check` serves text on hosts without PyAV.
    import av
    from av.container import InputContainer

# FFmpeg's names for formats that hold their own audio. A playlist or a script is none of them.
_FORMATS = (
    "wav,w64,aiff,au,caf,flac,mp3,ogg,mov,matroska,aac,ac3,eac3,amr,asf,wv,ape,nistsphere,"
    "avi,flv,mpeg,mpegts"
)
_NO_OTHER_SOURCE = {"protocol_whitelist": "none"}
_NO_READ_AHEAD = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}
_SIGNATURES = {
    "WAV": rb"R(IFF|F64)....WAVE",
    "W64": rb"riff\x2e\x91",
    "AIFF": rb"FORM....AIF",
    "FLAC": rb"fLaC",
    "MP3": rb"ID3[\x02-\x04]",
    "Ogg": rb"OggS",
    "WebM": rb"\x1a\x45\xdf\xa3",
}


def open_audio(file: BinaryIO, head: bytes, pcm: RawPcm | None, live: bool) -> InputContainer:
    name = None if pcm is None else pcm.encoding or "s16le"
    options = _NO_OTHER_SOURCE | {"format_whitelist": name or _FORMATS}
    if live:
        options |= _NO_READ_AHEAD
    if pcm is not None:
        options |= {"sample_rate": str(pcm.sample_rate), "ch_layout": f"{pcm.channels or 1}C"}
    try:
        return av.open(file, "r", name, container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):  # The last two from a seek to nowhere.
        raise _unreadable(head) from None


def _unreadable(head: bytes) -> RequestError:
    extent = headers.stated_extent(lambda offset, count: head[offset : offset + count])
    if extent and extent.start == extent.end:
        return invalid(
            "the audio's header states no samples, as when a recording broke off; "
            "repair it, or send it as raw PCM"
        )
    for name, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return invalid(f"the audio begins as {name} does, but is truncated or damaged")
    if head[4:8] == b"ftyp":
        return invalid("the audio is MP4 or M4A without its index: truncated, or sent live")
    if _is_text(head):
        return invalid("the input is text, not audio; a playlist or a link is never followed")
    return invalid(
        "the input is not audio in a known format, such as WAV, FLAC, MP3, Ogg, M4A or WebM; "
        "for raw PCM, give its sample rate"
    )


def _is_text(head: bytes) -> bool:
    text = head.decode("utf-8-sig", errors="replace")[:-1]  # It may end inside a character.
    return "\N{REPLACEMENT CHARACTER}" not in text and "".join(text.split()).isprintable()
