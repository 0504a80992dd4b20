"""/v1/audio: its parameters, and the shapes of a transcript."""

import contextlib
import json
import math
import zlib
from functools import partial
from typing import Any

from aiohttp import web

from tokenloom.client import subtitles
from tokenloom.client.transcripts import read_transcription
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom_gateway.callers import Caller
from tokenloom_gateway.http.errors import bad_value, in_terms_of, unsupported
from tokenloom_gateway.http.json_writing import to_json
from tokenloom_gateway.http.parameters import Parameters
from tokenloom_gateway.http.reply import Reply
from tokenloom_gateway.http.server import Routes
from tokenloom_gateway.http.uploads import Form, Uploads
from tokenloom_gateway.speech.transcript import Deltas
from tokenloom_gateway.transcription import Transcriber

_PLAIN, _TIMED = ("json", "text"), ("verbose_json", "srt", "vtt")
_NOT_TEXT = ("stream", "temperature", "num_beams", "no_speech_threshold")
_PARAMETER_OF = {name: name for name in ("model", "language", "prompt", *_NOT_TEXT)}
_FRAMES_A_SECOND = 100
_LONGEST_NUMBER = 64


class AudioRoutes:
    def __init__(self, transcriber: Transcriber, uploads: Uploads):
        self._transcriber = transcriber
        self._uploads = uploads
        self.table: Routes = {
            "/v1/audio/transcriptions": ("POST", partial(self._transcribe, translate=False)),
            "/v1/audio/translations": ("POST", partial(self._transcribe, translate=True)),
        }

    async def _transcribe(
        self, request: web.Request, caller: Caller, reply: Reply, translate: bool
    ) -> None:
        with in_terms_of(_PARAMETER_OF):
            async with self._uploads.received(request, caller) as form:
                config, kind, stream = _read_settings(form)
                config.translate = translate
                if stream:
                    await _stream(self._transcriber.stream(config, form.file, caller), reply)
                    return
                whole = await self._transcriber.answer(config, form.file, caller)
        if kind == "json":
            await reply.json({"text": whole.text, "usage": _usage(whole)})
        elif kind == "verbose_json":
            await reply.json({"task": "translate" if translate else "transcribe"} | _verbose(whole))
        else:
            content_type = "text/vtt" if kind == "vtt" else "text/plain"
            await reply.whole(_as_text(whole, kind).encode(), f"{content_type}; charset=utf-8")


def _read_settings(form: Form) -> tuple[pb.TranscriptionConfig, str, bool]:
    """A form has only text, and an empty field is the same as none."""
    fields: dict[str, Any] = {name: value for name, value in form.fields.items() if value != ""}
    for name in fields.keys() & _NOT_TEXT:
        with contextlib.suppress(ValueError):
            if len(text := str(fields[name])) <= _LONGEST_NUMBER:
                fields[name] = json.loads(text.lower())
    with Parameters(fields) as body:
        kind = body.choice("response_format", *_PLAIN, *_TIMED, default="json")
        config = pb.TranscriptionConfig(
            model=body.get("model", str) or "",
            language=_language(body),
            prompt=_prompt(body),
            timestamps=kind in _TIMED,
            num_beams=body.count("num_beams"),
            no_speech_threshold=body.get("no_speech_threshold", float),
        )
        body.only("temperature", 0)
        body.only("chunking_strategy", "auto")
        body.only("timestamp_granularities", ["segment"], "segment")
        if (stream := bool(body.get("stream", bool))) and kind in _TIMED:
            raise bad_value("stream", f"gives only text; it cannot go with response_format {kind}")
    return config, kind, stream


def _listed(body: Parameters, name: str) -> list[str]:
    values = body.any(name) if name in body else []
    return values if isinstance(values, list) else [values]


def _language(body: Parameters) -> str:
    named = {*_listed(body, "language"), *_listed(body, "languages")}
    if len(named) > 1:
        raise unsupported("languages", ", except with one language; name none to have it detected")
    return named.pop() if named else ""


def _prompt(body: Parameters) -> str:
    """Whisper takes keywords from the text that seems to come before the speech."""
    parts = ", ".join(_listed(body, "keywords")), body.get("prompt", str)
    return ". ".join(filter(None, parts))


async def _stream(deltas: Deltas, reply: Reply) -> None:
    texts = []
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            if delta.text:
                texts.append(delta.text)
                await reply.event(to_json({"type": "transcript.text.delta", "delta": delta.text}))
    await reply.event(to_json({"type": "transcript.text.done", "text": "".join(texts)}))
    await reply.event(b"[DONE]")


def _usage(whole: pb.TranscribeResponse) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(whole.duration)}


def _verbose(whole: pb.TranscribeResponse) -> dict[str, Any]:
    segments = [
        {
            "id": index,
            "seek": round(segment.start * _FRAMES_A_SECOND),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids[:],
            "temperature": 0.0,
            "avg_logprob": segment.avg_logprob,
            "compression_ratio": len(data := segment.text.encode()) / len(zlib.compress(data)),
            "no_speech_prob": segment.no_speech_prob,
        }
        for index, segment in enumerate(whole.segments)
    ]
    facts = {"language": whole.language, "duration": whole.duration, "text": whole.text}
    return facts | {"segments": segments, "usage": _usage(whole)}


def _as_text(whole: pb.TranscribeResponse, kind: str) -> str:
    if kind == "text":
        return whole.text + "\n"
    spoken = read_transcription(whole).segments
    if kind == "vtt":
        return subtitles.VTT_HEADER + "".join(map(subtitles.vtt_cue, spoken))
    return "".join(subtitles.srt_cue(number, each) for number, each in enumerate(spoken, 1))
